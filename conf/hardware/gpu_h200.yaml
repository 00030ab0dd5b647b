defaults:
  - gpu
  - _self_

kind: gpu  # NVIDIA H200, 141 GB; needs the cuda extra, or gpu-compiler for plan --compile
model: h200  # a run refuses any other model; the other keys are those of hardware=gpu
