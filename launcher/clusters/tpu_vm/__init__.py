"""`cluster=tpu_vm`."""
