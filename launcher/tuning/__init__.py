"""The tuning database: configs, jobs, results and golden versions. It imports no JAX."""
