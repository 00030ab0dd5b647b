kind: adamw  # Adam, with decay applied straight to the weights
beta1: 0.9  # decay of the mean gradient
beta2: 0.999  # decay of the mean squared gradient
epsilon: 1.0e-8  # added to the root of the latter
bias_correction: moments  # moments (Optax, PyTorch), rate (Keras: epsilon meets the raw root) or none
weight_decay: 0.01  # multiplied by the rate
no_decay: null  # patterns to spare; null spares biases and norms
