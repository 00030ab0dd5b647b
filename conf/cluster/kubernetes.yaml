defaults:
  - shared/queue@_here_
  - _self_

kind: kubernetes  # a JobSet per run; pods, GPUs and TPUs follow from hardware
