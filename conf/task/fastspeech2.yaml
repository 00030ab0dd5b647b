_target_: launcher.tasks.fastspeech2.FastSpeech2

train_files: null  # a folder of wavs and TextGrids, or a prepared one; with no files, the data is generated
eval_files: null  # null is a prepared folder's own validation set, or else held_out_fraction
held_out_fraction: 0.05  # the share of wavs held out when there are no eval_files
skip_invalid: false  # count and leave out faulty or overlong utterances, in place of refusing them
stats_file: null  # a run's stats.json, to standardise with; null is that of init_from, or the data's own
sequence_length: 189  # tokens per utterance, with padding
max_frames: 870  # mel frames per utterance, with padding
samples: 2  # held-out utterances to write pictures and audio of
output_attentions: false  # also write their attention maps
output_hidden_states: false  # also write their hidden states

model:
  num_layers: 2  # decoder blocks, which are the stack of layers
  encoder_layers: 2  # encoder blocks
  vocab_size: 149  # rows of the token table; token 0 is padding
  num_mels: 80  # mel bins
  max_positions: 2048  # rows of the fixed position table
  dropout: 0.2  # on each block's two outputs
  attention_dropout: 0.1  # on attention probabilities
  layer_norm_eps: 0.001  # added to the variance
  init_std: 0.02  # of the truncated normal that the token table and the blocks start from
  encoder:
    hidden_size: 64  # the width
    num_heads: 2  # attention heads; they must divide the width
    ff_size: 128  # the width between the two convolutions
    kernel_size: 3  # of both convolutions
    activation: mish  # mish, relu, gelu, gelu_tanh, swish, tanh or identity
  decoder:
    hidden_size: 64  # the width
    num_heads: 2  # attention heads; they must divide the width
    ff_size: 128  # the width between the two convolutions
    kernel_size: 3  # of both convolutions
    activation: mish  # mish, relu, gelu, gelu_tanh, swish, tanh or identity
  duration_predictor:
    num_layers: 2  # convolutions
    filters: 64  # their width
    kernel_size: 3  # in tokens
    dropout: 0.5  # after each
  variance_predictor:  # one for pitch and one for energy
    num_layers: 2  # convolutions
    filters: 64  # their width
    kernel_size: 3  # in tokens
    dropout: 0.5  # after each
  postnet:
    num_layers: 3  # convolutions; 0 leaves the postnet out
    filters: 64  # their width
    kernel_size: 5  # in frames
    dropout: 0.1  # after each

parts:
  before: [encoder, variance_adaptor]  # run ahead of the decoder blocks, in this order
  after: [mel_head, postnet]  # run behind them
  ties: {}  # parts that also read the weights of another
