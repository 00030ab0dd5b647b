kind: exponential  # learning_rate x decay_rate ^ (steps / decay_steps)
