# @package _global_
# Google's recipe for BERT-base on SQuAD 1.1. Name the files in task.train_files and task.eval_files.
defaults:
  - override /task: squad
  - override /schedule: polynomial
  - override /optimizer: adamw

task:
  init_from: google-bert/bert-base-uncased
batch:
  global_size: 12
train:
  epochs: 2
schedule:
  learning_rate: 3.0e-5
eval:
  every_epochs: 1
  metric: f1
  goal: max
log:
  every_steps: 100
