defaults:
  - shared/ipu@_here_
  - _self_

kind: ipu  # Graphcore's IPU model
devices_per_host: null  # null is as many as the plan requests
model_version: ipu2  # the chip to model: ipu1, ipu2 or ipu21
