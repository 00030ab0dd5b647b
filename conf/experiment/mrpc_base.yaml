# @package _global_
# Google's recipe for BERT-base on MRPC. Name the files in task.train_files and task.eval_files.
defaults:
  - override /task: mrpc
  - override /schedule: polynomial
  - override /optimizer: adamw

task:
  init_from: google-bert/bert-base-uncased
batch:
  global_size: 32
train:
  epochs: 3
schedule:
  learning_rate: 2.0e-5
eval:
  every_epochs: 1
  metric: accuracy
  goal: max
