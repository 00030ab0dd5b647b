defaults:
  - shared/queue@_here_
  - _self_

kind: kubernetes  # a JobSet per run; pods, GPUs and TPUs follow from hardware
image: ???  # it needs Bash, Python and this launcher, unless cluster.setup installs it
volume: ???  # the PersistentVolumeClaim that holds output_dir
mount_path: null  # where that volume is mounted, here and in the pods; null is output_dir
context: null  # null is kubectl's current one
namespace: null  # null is the context's
queue: null  # a Kueue LocalQueue
secret: launcher  # the Secret that holds the values for cluster.env
service_account: null  # the pods run as this
cpus: null  # requested per pod
memory: null  # per pod, such as 32Gi
gpu_type: null  # GKE's name for it, such as nvidia-h100-80gb; elsewhere use node_selector
node_selector: {}  # more labels that a node must have
annotations: {}  # for the pods, such as gke-gcsfuse/volumes: true
pod: {}  # metadata and spec to merge into each pod, such as tolerations; null removes a field
grace_seconds: 120  # the time to save in when a pod is evicted
search_workers: 4  # JobSets that work on a search side by side
