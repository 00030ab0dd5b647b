kind: phased  # weights and optimizer state live in host memory, and stream in layer by layer
