# Norms of weights and gradients, and every rule.
defaults:
  - health_ipu
  - _self_

collections:
  gradients:
    reductions: [l2_norm]  # the report draws these
rules:
  vanishing_gradient:
    action: warn  # or stop, or null
  update_ratio:
    action: warn  # or stop, or null
  all_zero:
    action: warn  # or stop, or null
  unchanged:
    action: warn  # or stop, or null
