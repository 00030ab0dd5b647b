num_layers: 24  # encoder layers
hidden_size: 1024  # the model's width
num_heads: 16  # attention heads; they must divide the width
ff_size: null  # the feed-forward width; null is 4 x hidden_size
vocab_size: 30522  # rows of the word table; null is the length of vocab_file, or 2048 without one
max_positions: 512  # rows of the position table
dropout: 0.1  # on embeddings and on each layer's two outputs
attention_dropout: 0.1  # on attention probabilities
layer_norm_eps: 1.0e-12  # added to the variance
init_std: 0.02  # of the truncated normal that matrices start from
