defaults:
  - shared/ipu@_here_
  - _self_

kind: ipu  # Graphcore's IPU model
model_version: ipu2  # the chip to model: ipu1, ipu2 or ipu21
