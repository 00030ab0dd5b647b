defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.mrpc.Mrpc

train_files: null  # tab-separated pairs; with no files at all, the data is generated
eval_files: null  # the pairs to judge, with or without labels
skip_invalid: false  # count and leave out faulty rows, in place of refusing the file
vocab_file: null  # a WordPiece vocab.txt or tokenizer.json; null is that of init_from, or is built from the training text
lowercase: true  # false keeps case and accents
strip_accents: null  # true strips all combining marks, false none; null strips accents when lowercasing
tokenizer: null  # how the tokenizer differs from BERT's; null is taken from init_from or a tokenizer.json
data_version: null  # the rules by which text is prepared; a launch records the newest, for its resumes
host_embedding: none  # look up on the host: none, words, all (words and positions) or merged (their sum)
sequence_length: 128  # tokens per pair, with [CLS] and both [SEP]; the longer sentence is cut first
pooler_activation: tanh  # tanh, or relu as in DistilBERT

parts:
  before: [word_embedding, input_embedding]  # run ahead of the stack of layers, in this order
  after: [pair_head]  # run behind it
  ties: {}  # parts that also read the weights of another
