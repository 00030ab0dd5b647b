# @package _global_
defaults:
  - override /model: big

data:
  noise: 0.3
trainer:
  max_epochs: 20
