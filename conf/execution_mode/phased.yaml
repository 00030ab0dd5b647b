kind: phased  # weights and optimizer state live in host memory, and stream in layer by layer
recompute: true  # must stay true: a layer's weights leave the device between its two passes
offload_optimizer: true  # must stay true
