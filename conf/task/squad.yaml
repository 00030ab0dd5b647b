defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.squad.Squad

# train_files: SQuAD 1.1 or 2.0 JSON; with no files at all, the data is generated
# eval_files: the questions to answer, with or without their answers
