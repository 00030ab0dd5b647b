# @schema launcher.config.cluster.Queue
# The keys that slurm, kubernetes and tpu_vm share.
{}
