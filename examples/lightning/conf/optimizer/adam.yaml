# @package model.optimizer
_target_: torch.optim.Adam
_partial_: true
lr: 0.01
