defaults:
  - tiny
  - _self_

num_layers: 24  # encoder layers
hidden_size: 1024  # the model's width
num_heads: 16  # attention heads; they must divide the width
vocab_size: 30522  # rows of the word table
