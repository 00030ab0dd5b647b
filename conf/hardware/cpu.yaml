kind: cpu  # as many virtual devices as the plan needs
hosts: null  # processes under MPI, else one process plays them all; null is 1, or the MPI size
devices_per_host: null  # null is as many as the plan needs
assignment: null  # [host, ordinal] for each device of each replica; null counts up
simulate: false  # a CPU needs no simulating, so true only marks the run as simulated
memory_gib: null  # the limit per device for plan --compile; null shares out this machine's memory
peak_tflops: null  # per device, to log the utilisation
