# The sizes of SmolLM2-135M.
defaults:
  - llama_tiny
  - _self_

num_layers: 30
hidden_size: 576
num_heads: 9
num_kv_heads: 3
ff_size: 1536
vocab_size: 49152
rope_theta: 100000.0
