defaults:
  - gpu
  - _self_

kind: gpu  # NVIDIA A100, 40 GB; needs the cuda extra, or gpu-compiler for plan --compile
model: a100_40  # a run refuses any other model; the other keys are those of hardware=gpu
