defaults:
  - model: llama_tiny
  - _self_

_target_: launcher.tasks.causal_lm.CausalLm

# train_files: text or conversations, as files, folders or globs; null is the text of Python's own help
# eval_files: held-out data; null holds out documents of the training files
