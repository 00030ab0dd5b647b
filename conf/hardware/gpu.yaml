kind: gpu  # NVIDIA GPUs; needs the cuda extra
model: null  # a100_40, a100_80, h100, h200 or b200, to compile without the GPU; null takes any
hosts: null  # processes, each with its own GPUs; null is 1, or the MPI size
devices_per_host: null  # GPUs per process; null is as many as the plan needs
assignment: null  # [host, ordinal] for each device of each replica; null counts up
simulate: false  # run this plan on virtual CPU devices
deterministic: true  # false is faster, and gives up bit-identical repeats and resumes
memory_gib: null  # the limit per GPU for plan --compile; null is what JAX may use, by default 75% of the card
peak_tflops: null  # per GPU, to log the utilisation; null knows the A100, H100, H200 and B200
