kind: ipu  # Graphcore's IPU model; it can be planned and simulated
hosts: 1  # one host drives all IPUs
devices_per_host: null  # null is as many as the plan requests
assignment: null  # [host, ordinal] for each device of each replica; null counts up
simulate: false  # run this plan on virtual CPU devices
