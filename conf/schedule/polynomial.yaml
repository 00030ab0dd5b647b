kind: polynomial  # from learning_rate down to end_learning_rate
warmup_fraction: 0.1  # warm up over this share of the run, unless steps or epochs are given
power: 1.0  # 1 is a straight line
end_learning_rate: 0.0  # reached after decay_steps, and then held
decay_steps: null  # null decays until the end of the run
decay_from: warmup_end  # when the decay's clock starts: warmup_end or start
