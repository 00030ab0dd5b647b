defaults:
  - shared/ipu@_here_
  - _self_

kind: ipu  # Graphcore IPU-POD16
devices_per_host: 16  # IPUs
