# @package _global_
hydra:
  sweeper:
    params:
      optimizer: adam,sgd
      model.optimizer.lr: 0.003,0.03
