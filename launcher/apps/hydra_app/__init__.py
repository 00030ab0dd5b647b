"""A user's own Hydra app: `launcher -- python train.py`, and `hydra/launcher=accel`."""
