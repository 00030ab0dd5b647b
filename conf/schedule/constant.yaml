kind: constant  # learning_rate throughout, after any warm-up
warmup_fraction: null  # warm up over this share of the run
