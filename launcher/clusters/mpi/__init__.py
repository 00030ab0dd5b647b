"""`cluster=mpi`."""
