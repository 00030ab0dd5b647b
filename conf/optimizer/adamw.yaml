kind: adamw  # Adam, with decay applied straight to the weights
