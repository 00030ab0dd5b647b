# The keys that all IPU options share.
hosts: 1  # one host drives all IPUs
assignment: null  # must stay null: PopART chooses the IPUs
simulate: false  # run this plan on virtual CPU devices
model_version: null  # run on the IPU model in place of hardware: ipu1, ipu2 or ipu21
python: null  # the Poplar SDK's Python, or a command that ends in it

stochastic_rounding: false  # keep the weights in float16 too, and round at random
floating_point_exceptions: false  # stop at the first overflow or NaN
half_partials: false  # add up products in float16
half_optimizer_state: false  # keep the first moment in float16
memory_proportion: null  # the share of memory for a product's temporaries: one number, or one per IPU
serialize_matmuls: false  # do the layers' wide products as several square ones
projection_slices: 1  # pieces of a product with a tied table
shard_optimizer: false  # spread the optimizer state over the replicas
outlining: true  # share the code of repeated pieces of the graph
fully_connected_pass: true  # let the compiler plan a product with its backward pass in mind
max_copy_merge_size: null  # bytes up to which host copies are merged; null is the compiler's choice
exchange_target: null  # what exchanges are tuned for: balanced, cycles or memory
group_host_syncs: false  # do all of a step's host transfers together
constant_weights: true  # inference: compile the weights in
synthetic_fill: random_normal  # what task.data=synthetic fills the inputs with: random_normal or zeros
engine_cache: false  # keep compiled programs in cache_dir
reports: false  # write the graph and execution reports into the run's reports/
cycle_count: false  # count the cycles of each call

split_layers: false  # phased: attention and feed-forward each get a phase
attention_slices: 1  # phased: pieces of attention, each with a phase
feed_forward_slices: 1  # phased: pieces of feed-forward; it goes with attention_slices
embedding_slices: 1  # phased: pieces of the word table
batch_slices: 1  # phased: pieces of a micro batch
io_tiles: 0  # phased: tiles per IPU that only move data
shard_weights: false  # phased: spread the weights over the replicas
