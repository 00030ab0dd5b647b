kind: sgd  # v = momentum v + (1 - dampening) (g + weight_decay w), then w = w - rate v
momentum: 0.9  # decay of the velocity
dampening: 0.0  # null is the momentum, which makes the velocity a moving average
velocity_scaling: 1.0  # the velocity is stored times this; it cancels out of the update
weight_decay: 0.0  # an L2 penalty, which passes through the velocity
no_decay: null  # patterns to spare; null spares biases and norms
