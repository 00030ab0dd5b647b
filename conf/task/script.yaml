_target_: script  # any program, in place of a JAX task
