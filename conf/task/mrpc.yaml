defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.mrpc.Mrpc

# train_files: tab-separated pairs; with no files at all, the data is generated
# eval_files: the pairs to judge, with or without labels
