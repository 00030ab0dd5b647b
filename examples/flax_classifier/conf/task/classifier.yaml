# @package _global_
task:
  _target_: classifier.Classifier
  images: 4096  # training examples
  size: 16  # of an image's side
  classes: 6  # directions to tell apart
  width: 32  # channels
batch:
  global_size: 64
schedule:
  learning_rate: 0.01
ema:
  decay: 0.99
