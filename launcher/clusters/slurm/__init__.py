"""`cluster=slurm`."""
