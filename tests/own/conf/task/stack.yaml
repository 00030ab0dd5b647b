_target_: own_tasks.Stack
model: {num_layers: 5, width: 16}
fault: null
passthrough: [name]
parts:
  before: [embed]
  after: [head]
  ties: {head: embed}
