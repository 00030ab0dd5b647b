defaults:
  - model: tiny
  - _self_

_target_: launcher.tasks.squad.Squad

train_files: null  # SQuAD 1.1 or 2.0 JSON; with no files at all, the data is generated
eval_files: null  # the questions to answer, with or without their answers
skip_invalid: false  # count and leave out faulty questions, in place of refusing the file
vocab_file: null  # a WordPiece vocab.txt or tokenizer.json; null is that of init_from, or is built from the training text
lowercase: true  # false keeps case and accents
strip_accents: null  # true strips all combining marks, false none; null strips accents when lowercasing
tokenizer: null  # how the tokenizer differs from BERT's; null is taken from init_from or a tokenizer.json
data_version: null  # the rules by which text is prepared; a launch records the newest, for its resumes
host_embedding: none  # look up on the host: none, words, all (words and positions) or merged (their sum)
sequence_length: 384  # tokens per window, with the question, [CLS] and both [SEP]
stride: null  # tokens from one window's start to the next; null is 128, or 64 below length 384
max_question_length: 64  # a longer question is cut, in tokens
max_answer_length: 30  # a longer span is no answer, in tokens
n_best: 20  # starts and ends to pair per window, and answers to keep per question
null_threshold: null  # give no answer if that scores this much above the best span; null is 0 for SQuAD 2.0, else never
evaluation_script_file: null  # a Python script that is given the questions and predictions.json

parts:
  before: [word_embedding, input_embedding]  # run ahead of the stack of layers, in this order
  after: [span_head]  # run behind it
  ties: {}  # parts that also read the weights of another
