"""The tuner's measuring process: it compiles a solver, checks its answer, and times it."""
