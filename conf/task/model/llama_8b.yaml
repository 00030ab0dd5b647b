# The sizes of Llama 3 8B.
defaults:
  - llama_tiny
  - _self_

num_layers: 32
hidden_size: 4096
num_heads: 32
num_kv_heads: 8
ff_size: 14336
vocab_size: 128256
rope_theta: 500000.0
tie_embeddings: false
