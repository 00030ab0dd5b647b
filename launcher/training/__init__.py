"""The worker and the one loop: data order, logging, evaluation and checkpoints."""
