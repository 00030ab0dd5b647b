defaults:
  - gpu
  - _self_

kind: gpu  # NVIDIA A100, 80 GB; needs the cuda extra, or gpu-compiler for plan --compile
model: a100_80  # a run refuses any other model; the other keys are those of hardware=gpu
