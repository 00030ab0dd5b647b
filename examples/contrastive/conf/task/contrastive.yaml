# @package _global_
task:
  _target_: contrastive.Contrastive
  features: 32  # of each view
  width: 64  # of the encoders
  pairs: 1000000  # the length of the stream
  data_shards: 4  # so 1, 2 or 4 hosts can read it
batch:
  global_size: 64  # each pair is told apart from 63 others
