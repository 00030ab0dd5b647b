"""The trainer's sections of the config."""
