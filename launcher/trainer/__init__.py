"""The JAX trainer, which is one of the apps."""
