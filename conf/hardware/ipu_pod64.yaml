kind: ipu  # Graphcore IPU-POD64; it can be planned and simulated
hosts: 1  # one host drives all IPUs
devices_per_host: 64  # IPUs
assignment: null  # [host, ordinal] for each device of each replica; null counts up
simulate: false  # run this plan on virtual CPU devices
