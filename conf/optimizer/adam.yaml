kind: adam  # Adam, with any decay added to the gradient
beta1: 0.9  # decay of the mean gradient
beta2: 0.999  # decay of the mean squared gradient
epsilon: 1.0e-8  # added to the root of the latter
bias_correction: moments  # moments (Optax, PyTorch), rate (Keras: epsilon meets the raw root) or none
weight_decay: 0.0  # an L2 penalty
no_decay: null  # patterns to spare; null spares biases and norms
