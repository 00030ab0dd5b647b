defaults:
  - shared/queue@_here_
  - _self_

kind: tpu_vm  # all workers of an existing Cloud TPU slice, through gcloud
