"""`cluster=kubernetes`."""
