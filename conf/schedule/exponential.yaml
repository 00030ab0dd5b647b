kind: exponential  # learning_rate x decay_rate ^ (steps / decay_steps)
warmup_fraction: 0.1  # warm up over this share of the run, unless steps or epochs are given
decay_rate: 0.9  # the factor per decay_steps
decay_steps: 100  # steps per factor
staircase: true  # false decays a little at every step
decay_from: warmup_end  # when the decay's clock starts: warmup_end or start
