# @package model.optimizer
_target_: torch.optim.SGD
_partial_: true
lr: 0.05
momentum: 0.9
