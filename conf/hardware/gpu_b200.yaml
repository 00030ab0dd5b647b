defaults:
  - gpu
  - _self_

kind: gpu  # NVIDIA B200, 180 GB; needs the cuda extra, or gpu-compiler for plan --compile
model: b200  # a run refuses any other model; the other keys are those of hardware=gpu
