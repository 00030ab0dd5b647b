defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.bert_pretraining.BertPretraining

# train_files: files, folders or globs; null is the text of Python's own help
# eval_files: held-out data; null holds out documents of the training text
