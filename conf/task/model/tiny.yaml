num_layers: 2  # encoder layers
hidden_size: 128  # the model's width
num_heads: 2  # attention heads; they must divide the width
ff_size: null  # the feed-forward width; null is 4 x hidden_size
vocab_size: null  # rows of the word table; null is the length of vocab_file, or 2048 without one
max_positions: 512  # rows of the position table
dropout: 0.1  # on embeddings and on each layer's two outputs
attention_dropout: 0.1  # on attention probabilities
layer_norm_eps: 1.0e-12  # added to the variance
init_std: 0.02  # of the truncated normal that matrices start from
activation: gelu  # gelu, gelu_tanh, gelu_sigmoid, relu or leaky_relu
relu_leak: 0.1  # the slope of leaky_relu below 0
attention_bias: true  # false leaves the biases out of attention, as Graphcore's BERT does
segments: true  # false leaves the segment table out, as DistilBERT does
position_init: random  # what the position table starts as: random, cosine or sinusoid
mask_padding: true  # false lets attention see the padding
train_word_lookup: true  # false sends no gradient through the lookup; a tied head still trains the table
