# The keys that slurm, kubernetes and tpu_vm share.
wait: false  # stay until the runs have ended, and exit with their status
setup: []  # Bash lines that each job runs first, such as "module load cuda"
python: null  # the job's Python; null is this one on Slurm without a container, and else python3
env: []  # names of variables that the job needs; their values are never written down
max_retries: 3  # starts that a run may lose to faults of the machine, with no new checkpoint between them
demo_data: false  # allow a job to train on the built-in demo data
prepare_data: true  # prepare and check the data before submitting; false leaves that to the jobs
check_memory: true  # before submitting, compile for the GPUs or TPUs, where their compiler is installed, and refuse what will not fit

snapshot:
  exclude: []  # more to link in place of copying, as patterns like those of .gitignore
  include: []  # files or folders to copy although they would be linked
  link: []  # files or folders to link; the launch checks that the jobs can reach them
  max_megabytes: 100.0  # a larger snapshot is refused
