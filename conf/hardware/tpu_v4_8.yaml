kind: tpu  # Cloud TPU v4-8; needs the tpu extra
generation: v4  # v4, v5e, v5p or v6e
topology: 2x2x1  # the slice, in chips
hosts: null  # null follows from the topology: 1
devices_per_host: null  # null follows from the topology: 4
assignment: null  # [host, ordinal] for each device of each replica; null puts stages on neighbouring chips
simulate: false  # run this plan on virtual CPU devices
memory_gib: null  # the limit per chip for plan --compile; null is the compiler's, 30.75
peak_tflops: null  # per chip, to log the utilisation; null is 275
