_target_: spirals.Spirals  # found in the working directory, or beside the --config-dir
arms: 3  # spirals to tell apart
points: 4096  # training examples
width: 64  # of the two hidden layers
dropout: 0.1  # before the output layer
