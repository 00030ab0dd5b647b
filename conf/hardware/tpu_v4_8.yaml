kind: tpu  # Cloud TPU v4-8; needs the tpu extra
generation: v4  # v4, v5e, v5p or v6e
topology: 2x2x1  # the slice, in chips
# hosts: null follows from the topology: 1
# devices_per_host: null follows from the topology: 4
# assignment: [host, ordinal] for each device of each replica; null puts stages on neighbouring chips
# memory_gib: the limit per chip for plan --compile; null is the compiler's, 30.75
# peak_tflops: per chip, to log the utilisation; null is 275
