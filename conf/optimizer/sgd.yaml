kind: sgd  # v = momentum v + (1 - dampening) (g + weight_decay w), then w = w - rate v
# weight_decay: an L2 penalty, which passes through the velocity
