kind: gpu  # NVIDIA GPUs; needs the cuda extra
hosts: null  # processes, each with its own GPUs; null is 1, or the MPI size
devices_per_host: null  # GPUs per process; null is as many as the plan needs
assignment: null  # [host, ordinal] for each device of each replica; null counts up
simulate: false  # run this plan on virtual CPU devices
memory_gib: null  # the limit per GPU for plan --compile; null asks the GPU
peak_tflops: null  # per GPU, to log the utilisation; null knows the A100, H100 and H200
