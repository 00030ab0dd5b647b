kind: mpi  # one process for each of hardware.hosts; needs the mpi extra
