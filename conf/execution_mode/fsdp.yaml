kind: fsdp  # each replica stores a slice of every weight, and gathers a layer when it needs it
recompute: true  # false keeps the gathered weights and all activations for the backward pass
