kind: local  # a worker process on this machine
