seed: 0
width: 64
lr: 0.01
steps: 100
