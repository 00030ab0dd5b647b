_target_: hydra_app  # your own Hydra app; a command after -- chooses this
