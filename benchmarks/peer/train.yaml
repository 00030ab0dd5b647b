lr: 0.001
steps: 50
cache_dir: ???
