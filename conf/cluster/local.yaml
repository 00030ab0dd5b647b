kind: local  # a worker process on this machine
workers: 1  # points of a sweep that run side by side, each on its own cores or GPUs
