"""`task=script`: any program as the task."""
