# As much of health as needs no gradients, which an IPU does not hand out.
hook:
  save_interval: ${debug.every_steps}  # when the rules look anyway
  eval:
    end_step: 0  # the weights are those of the training
collections:
  weights:
    reductions: [l2_norm]  # the report draws these
  biases:
    reductions: [l2_norm]  # likewise
rules:
  non_finite:
    action: stop  # or warn, or null
  loss_not_decreasing:
    action: warn  # or stop, or null
  overfit:
    action: warn  # or stop, or null
  stalled:
    action: warn  # or stop, or null
