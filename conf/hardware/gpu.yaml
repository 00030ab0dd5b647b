kind: gpu  # NVIDIA GPUs; needs the cuda extra
devices_per_host: 1  # GPUs to use
