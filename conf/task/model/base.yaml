defaults:
  - tiny
  - _self_

num_layers: 12  # encoder layers
hidden_size: 768  # the model's width
num_heads: 12  # attention heads; they must divide the width
vocab_size: 30522  # rows of the word table
