kind: local  # a worker process on this machine
lease_seconds: 30.0  # a run whose owner is silent for this long may be taken over
