"""What a run does. Each app plans its points, and checks and runs them in a worker."""
