"""Where runs are started. Each cluster is a folder, found by its entry point."""
