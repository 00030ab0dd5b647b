"""The runner for CPU, GPU and TPU, through JAX."""
