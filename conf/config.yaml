# Keys that every option of a group shares stand here; the rest stand in the option's file.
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

name: null  # the experiment's folder; repeating a named command continues it
seed: 0  # decides initial weights, data order, masking and dropout
precision: float32  # float32, bfloat16 or float16; master weights stay float32
output_dir: outputs  # experiments go here
cache_dir: null  # prepared data and compiled programs; null is ~/.cache/launcher
rebuild_cache: false  # prepare the data again, even if it is cached
export: true  # write model.onnx when the run has finished
ignore_changes: []  # patterns of files or folders whose changes do not count, such as those that a script writes
preset: null  # a Graphcore JSON preset, which the command line then overrides

batch:
  micro: null  # examples per replica and pass; null is 16, or fewer if global_size asks for it
  accumulation: null  # passes per weight update; null is 1 or what fills an IPU pipeline, or follows from global_size
  replicas: null  # copies of the model; null fills the GPUs or TPU chips, and is otherwise 1 per host
  global_size: null  # examples per weight update: micro x accumulation x replicas
  device_iterations: 1  # weight updates per host call

train:
  steps: 500  # length in weight updates
  epochs: null  # length in passes over the data, in place of steps
  shuffle: true  # a new order of examples in each epoch
  drop_remainder: true  # false fills an epoch's last batch with its first examples

eval:
  every_steps: 250  # score the held-out data this often, and always at the end
  every_epochs: null  # the same in epochs, in place of every_steps
  max_examples: null  # score only the first so many; 0 turns evaluation off
  metric: loss  # decides which evaluation is the best
  goal: null  # min or max; null will do for a well-known name, such as loss or accuracy
  patience: null  # stop after this many evaluations in a row without a new best; the best is kept as the result
  min_delta: 0.0  # a smaller gain than this is no new best

inference:
  enabled: false  # train nothing; score and time the model on the held-out data
  passes: 1  # how often to go through that data
  low_latency: false  # hand over one micro batch at a time, and wait for its result
  realtime: false  # ask the kernel for real-time scheduling, where the process is allowed it

validation: {}  # score once more after training, with these changes, such as validation.batch.micro=64

log:
  every_steps: 10  # a line in metrics.jsonl this often
  window: 1  # logged losses are averaged over this many steps
  level: info  # debug, info, warning or error
  tensorboard: true  # write the metrics for TensorBoard too
  histograms: false  # add the weights' histograms and L2 norms to TensorBoard at each checkpoint
  wandb: null  # a Weights & Biases project to send them to; needs the wandb extra

checkpoint:
  every_steps: null  # save this often; there is always a save at the end and on a signal
  every_epochs: null  # save after this many epochs
  every_minutes: 10.0  # save when the last save is this old
  keep_last: 2  # how many of the newest to keep; 0 without keep_best or eval.patience saves nothing
  keep_best: false  # also keep the best by eval.metric, as the run's result

debug:
  config: null  # a SageMaker Debugger hook JSON, in place of hook and collections; null reads $SMDEBUG_CONFIG_FILE_PATH
  output_dir: null  # each run's tensors get a folder in here; null keeps them in the run's own
  every_steps: 100  # the rules look at weights and gradients this often
  ignore: []  # regular expressions of tensors that no rule looks at
  float_checks: false  # when a run diverges, find the operation that made the first NaN or infinity
  collections: {}  # what to save, by name; each takes the keys of hook down to save_shape, and save_histogram
  hook:
    save_interval: null  # save at the multiples of this; null is 500
    save_steps: null  # and at these steps
    start_step: null  # the interval holds from this step on
    end_step: null  # and below this one
    train: null  # those four keys, for training alone
    eval: null  # for evaluation, in which each batch is a step
    predict: null  # for inference
    global: null  # a hook file may have these, but no step here is outside the three modes
    include_regex: []  # the patterns of the collection called default
    reductions: null  # such as [mean, abs_max, l2_norm]; null saves whole tensors
    save_raw_tensor: null  # save the whole tensor too; null is true without reductions or save_shape
    save_shape: null  # save the shape, even if nothing else
    save_all: false  # save every tensor
    include_workers: one  # all saves each replica's inputs and outputs apart
    export_tensorboard: false  # write histograms and scalars of what is saved
    tensorboard_dir: null  # where to, in a folder for each run; null is beside the tensors
  rules:
    non_finite:
      action: null  # warn or stop, when a tensor holds NaN or infinity
      only_nan: false  # let infinity pass
    vanishing_gradient:
      action: null  # warn or stop, when a gradient is tiny
      threshold: 1.0e-7  # of its mean absolute value
      patience: 2  # looks in a row
    update_ratio:
      action: null  # warn or stop, when a step's update is out of proportion to its weight
      smallest: 1.0e-8  # of the ratio of their L2 norms
      largest: 10.0  # likewise
      patience: 2  # looks in a row
    all_zero:
      action: null  # warn or stop, when a weight or gradient is zeros
      percent: 100.0  # of its elements
      patience: 2  # looks in a row
    unchanged:
      action: null  # warn or stop, when a step leaves a trained parameter as it was
      patience: 3  # looks in a row
    loss_not_decreasing:
      action: null  # warn or stop, when the mean loss of one stretch is no lower than that of the last
      steps: 500  # the length of a stretch
      percent: 0.1  # the least fall that counts
    overfit:
      action: null  # warn or stop, when the held-out loss is above the training loss
      ratio: 0.1  # by more than this share
      patience: 2  # evaluations in a row
    stalled:
      action: null  # warn or stop, when the run makes no progress
      seconds: 1800.0  # for this long

profile:
  steps: 0  # record a JAX trace of this many steps, or in inference batches
  start_step: 10  # the first of them
  memory: false  # write how much memory the compiled step needs

tuning:
  golden: null  # latest, or a version: take the fastest known layout from the tuning database
  db: null  # a file or a PostgreSQL URL; null is $LAUNCHER_TUNING_DB, or else outputs/tuning.db
  arch: null  # whose measurements to go by, as launcher tune status names them; null is this machine's, or the only ones

search:
  trials: null  # with -m, try this many points chosen by Optuna in place of all; needs the search extra
  objective: null  # a metric from metrics.jsonl; null is the held-out eval.metric, or else the loss
  goal: null  # min or max; null will do for eval.metric, or a well-known name
  sampler: tpe  # tpe or random
  seed: 0  # of the sampler
  startup_trials: 5  # trials that must finish before any is modelled or pruned
  prune: false  # stop a trial that is worse than the median of the finished ones at the same step
  prune_after_steps: 0  # prune no trial before this step

task:
  data: files  # files, generated (random, made on the host) or synthetic (one batch, kept on the device)
  generated_examples: 1024  # the length of an epoch of generated or synthetic data
  frozen: []  # patterns of parameters that are not trained, such as "layers.0.*"
  passthrough: []  # fields that stay on the host and are handed to score(), such as strings
  parts: null  # what runs before and after a stack of like layers; see docs/tasks.md
  init_from: null  # first weights: a Hugging Face name or folder, a run, or an ONNX or TensorFlow checkpoint
  init_except: []  # patterns of parameters that start fresh all the same

execution_mode:
  recompute: false  # keep only each layer's input, and redo the layer in the backward pass
  offload_optimizer: false  # keep the optimizer state in host memory

infeed:
  parallelism: 1  # threads that build batches; their order stays the same
  prefetch: 2  # batches that each thread may work ahead; 0 builds each when it is needed
  skip_enqueue: false  # compile the step on shapes, feed nothing and end
  benchmark_only: false  # build the batches with no device, and report their rate

cluster:
  lease_seconds: 30.0  # a run whose owner is silent for this long may be taken over
  stall_seconds: 3600.0  # a run that makes no progress for this long is ended as hung; null waits for ever

schedule:
  learning_rate: 0.001  # the peak rate
  warmup_steps: null  # rise from 0 over this many steps
  warmup_epochs: null  # or over this many epochs; each option has a warmup_fraction too
  start_epoch: 0  # skip the steps, data and schedules of the epochs before this one
  loss_scale:
    value: null  # the scale, or the first one; null is 1, 32768 when dynamic, or 128 for float16 on an IPU
    table: null  # such as {0: 128, 500: 1024}; each value holds until the next key
    unit: step  # what the table's keys count: step or epoch
    dynamic: null  # halve and skip on overflow; null is true for float16 with no value or table, except on an IPU
    growth_interval: 2000  # dynamic: double the scale after this many good steps

optimizer:
  reduction: mean  # mean divides each loss by its count over the global batch; sum does not
  clip_norm: 1.0  # scale gradients down to this global norm; null for no clipping
  rate_factors: {}  # pattern to factor on the rate, such as {word_embedding.*: 8}

# Read only when Hydra itself runs the jobs, as with hydra/launcher=joblib.
hydra:
  run:
    dir: ${output_dir}/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: ${output_dir}/${now:%Y-%m-%d}/${now:%H-%M-%S}
  job:
    name: launcher
