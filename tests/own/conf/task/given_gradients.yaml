_target_: own_tasks.GivenGradients
start: ???
gradients: ???
