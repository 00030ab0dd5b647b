kind: cpu  # as many virtual devices as the plan needs
