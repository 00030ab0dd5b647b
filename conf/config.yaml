# The keys and their defaults come from the schemas, and docs/keys.md lists them. A file in this
# folder holds only what differs. `launcher --cfg job` prints all the values of a run.
defaults:
  - _self_
  - task: bert_pretraining
  - execution_mode: replicated
  - schedule: cosine
  - hardware: cpu
  - optimizer: adamw
  - infeed: per_host
  - cluster: local
  - debug: "off"
  - experiment: null
  - override hydra/job_logging: stdout

# Read only when Hydra itself runs the jobs, as with hydra/launcher=joblib.
hydra:
  run:
    dir: ${output_dir}/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: ${output_dir}/${now:%Y-%m-%d}/${now:%H-%M-%S}
  job:
    name: launcher
