defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.bert_pretraining.BertPretraining

format: text  # text (plain, JSONL, CSV or Parquet) or records (Graphcore's binary files)
train_files: null  # files, folders or globs; null is the text of Python's own help
text_field: text  # the field or column with the text; null reads every file as plain text
eval_files: null  # held-out data; null holds out documents of the training text
held_out_fraction: 0.05  # the share held out when there are no eval_files
vocab_file: null  # a WordPiece vocab.txt or tokenizer.json; null is that of init_from, or is built from the training text
lowercase: true  # false keeps case and accents
strip_accents: null  # true strips all combining marks, false none; null strips accents when lowercasing
tokenizer: null  # how the tokenizer differs from BERT's; null is taken from init_from or a tokenizer.json
data_version: null  # the rules by which text is prepared; a launch records the newest, for its resumes
sequence_length: 64  # tokens per example, with [CLS] and both [SEP]
mask_fraction: 0.15  # the share of tokens to predict
mask_tokens: null  # the most to predict per example; null has no limit, and is 20 in records
duplication_factor: 1  # records: how often each file holds the text; an epoch reads one such share
epochs_in_memory: 0  # records: keep this many epochs in memory; 0 reads from the files
mlm_transform: true  # false leaves out the dense layer and norm before the projection
mlm_bias: true  # false leaves out the projection's bias
perplexity: true  # report the masked words' perplexity

parts:
  before: [word_embedding, input_embedding]  # run ahead of the stack of layers, in this order
  after: [mlm_transform, mlm_head, nsp_head]  # run behind it
  ties: {mlm_head: word_embedding}  # the first also reads the weights of the second
