kind: replicated  # every replica holds the whole model on one device
