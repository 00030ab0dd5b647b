"""What scripts and Hydra apps share: starting a program's ranks, watching and reading it."""
