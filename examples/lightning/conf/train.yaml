defaults:
  - _self_
  - model: small
  - optimizer: adam
  - logger: csv
  - experiment: null

seed: 0
ckpt_path: last  # go on from the newest checkpoint, if there is one
output_dir: ${hydra:runtime.output_dir}

data:
  _target_: rings.Rings
  examples: 512
  noise: 0.15
  batch_size: 64

trainer:
  _target_: lightning.Trainer
  max_epochs: 10
  devices: 1
  num_nodes: 1
  default_root_dir: ${output_dir}
  log_every_n_steps: 4
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${output_dir}/checkpoints
      save_last: true
