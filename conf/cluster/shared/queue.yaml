# @schema launcher.config.cluster.QueueSettings
# The keys that slurm, kubernetes and tpu_vm share.
{}
