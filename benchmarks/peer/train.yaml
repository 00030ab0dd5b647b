lr: 0.001
steps: 50
model: {}  # what differs from the tiny model
cache_dir: ???
