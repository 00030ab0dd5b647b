defaults:
  - shared/ipu@_here_
  - _self_

kind: ipu  # Graphcore IPU-POD4
devices_per_host: 4  # IPUs
