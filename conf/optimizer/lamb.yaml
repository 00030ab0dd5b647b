kind: lamb  # AdamW, with each tensor's step scaled to that tensor's norm
beta1: 0.9  # decay of the mean gradient
beta2: 0.999  # decay of the mean squared gradient
epsilon: 1.0e-6  # added to the root of the latter
bias_correction: moments  # moments (Optax, PyTorch), rate (Keras: epsilon meets the raw root) or none
weight_decay: 0.01  # added to the step before it is scaled
no_decay: null  # patterns to spare; null spares biases and norms
max_weight_norm: 10.0  # the tensor's norm counts as at most this; null for no limit
