defaults:
  - shared/queue@_here_
  - _self_

kind: slurm  # job arrays; nodes and GPUs follow from hardware
name: null  # Slurm's ClusterName; null is this machine's, and any other is refused
partition: null  # null is the cluster's default
account: null  # the account to charge
qos: null  # the quality of service
time: null  # per job: minutes, 90m, 4h, 2d or D-HH:MM:SS; a longer run is requeued
warning_seconds: null  # the time to save in before the limit; null is 120, or a quarter of a short job
cpus: null  # per node; null is Slurm's default, often 1
memory: null  # per node, such as 32G
gpu_type: null  # as in Slurm's GRES, such as a100
container: []  # a command that runs the rest inside one, such as apptainer exec --nv image.sif
sbatch: []  # more #SBATCH lines, such as --constraint=ib
inherit_env: true  # jobs get all of this shell's variables; false gives only the basics and cluster.env
max_parallel: null  # the most jobs that may run at once
points_per_job: 1  # points that run one after another in a job, and share its compile
search_workers: 4  # jobs that work on a search side by side
max_array_size: null  # longer arrays are split; null asks Slurm, and plan assumes 1001
after: null  # an experiment's folder; start only when all its runs have finished
