# The sizes of Llama 3.2 1B.
defaults:
  - llama_tiny
  - _self_

num_layers: 16
hidden_size: 2048
num_heads: 32
num_kv_heads: 8
ff_size: 8192
vocab_size: 128256
rope_theta: 500000.0
