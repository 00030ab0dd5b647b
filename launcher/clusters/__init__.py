"""Starting, watching and stopping workers. Nothing here imports JAX."""
