# The sizes of Llama 3 70B.
defaults:
  - llama_tiny
  - _self_

num_layers: 80
hidden_size: 8192
num_heads: 64
num_kv_heads: 8
ff_size: 28672
vocab_size: 128256
rope_theta: 500000.0
tie_embeddings: false
