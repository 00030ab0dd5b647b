kind: constant  # learning_rate throughout, after any warm-up
