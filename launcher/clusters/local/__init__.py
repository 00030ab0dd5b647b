"""`cluster=local`."""
