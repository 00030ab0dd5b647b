defaults:
  - shared/queue@_here_
  - _self_

kind: tpu_vm  # all workers of an existing Cloud TPU slice, through gcloud
slice: ???  # its name
zone: ???  # such as us-west4-a
project: null  # null is gcloud's current one
ssh_flags: []  # more for gcloud's ssh, such as --internal-ip
