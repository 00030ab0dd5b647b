defaults:
  - shared/queue@_here_
  - _self_

kind: slurm  # job arrays; nodes and GPUs follow from hardware
