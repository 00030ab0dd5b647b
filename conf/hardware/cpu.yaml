kind: cpu  # as many virtual devices as the plan needs
# hosts: processes under MPI, else one process plays them all; null is 1, or the MPI size
# simulate: a CPU needs no simulating, so true only marks the run as simulated
# memory_gib: the limit per device for plan --compile; null shares out this machine's memory
