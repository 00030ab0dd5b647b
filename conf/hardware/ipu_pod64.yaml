defaults:
  - shared/ipu@_here_
  - _self_

kind: ipu  # Graphcore IPU-POD64
devices_per_host: 64  # IPUs
