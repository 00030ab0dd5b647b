kind: gpu  # NVIDIA GPUs; needs the cuda extra
# hosts: processes, each with its own GPUs; null is 1, or the MPI size
# devices_per_host: GPUs per process; null is as many as the plan needs
# memory_gib: the limit per GPU for plan --compile; null is what JAX may use, by default 75% of the card
# peak_tflops: per GPU, to log the utilisation; null knows the A100, H100, H200 and B200
