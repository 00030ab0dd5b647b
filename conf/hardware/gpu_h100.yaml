defaults:
  - gpu
  - _self_

kind: gpu  # NVIDIA H100, 80 GB; needs the cuda extra, or gpu-compiler for plan --compile
model: h100  # a run refuses any other model; the other keys are those of hardware=gpu
