defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.bert_pretraining.BertPretraining

train_files: null  # UTF-8 text: files, folders or globs; null is the text of Python's own help
eval_files: null  # held-out text; null holds out documents of train_files
held_out_fraction: 0.05  # the share held out when there are no eval_files
vocab_file: null  # a WordPiece vocab.txt; null builds one from the training text
lowercase: true  # false keeps case and accents
sequence_length: 64  # tokens per example, with [CLS] and both [SEP]
mask_fraction: 0.15  # the share of tokens to predict

parts:
  before: [word_embedding, input_embedding]  # run ahead of the stack of layers, in this order
  after: [mlm_transform, mlm_head, nsp_head]  # run behind it
  ties: {mlm_head: word_embedding}  # the first also reads the weights of the second
