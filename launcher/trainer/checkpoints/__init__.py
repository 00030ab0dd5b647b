"""Saving and restoring a run's state, and loading pretrained weights."""
