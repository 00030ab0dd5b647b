# @package _global_
# Pretraining of BERT-base on short sequences. Name your text in task.train_files.
defaults:
  - override /task: bert_pretraining
  - override /task/model: base
  - override /schedule: polynomial
  - override /optimizer: adamw

precision: bfloat16
task:
  sequence_length: 128
batch:
  micro: 32
  global_size: 256
train:
  steps: 900000
schedule:
  learning_rate: 1.0e-4
  warmup_steps: 10000
eval:
  every_steps: 10000
  max_examples: 10000
log:
  every_steps: 100
