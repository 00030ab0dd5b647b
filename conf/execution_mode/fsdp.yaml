kind: fsdp  # each replica stores a slice of every weight, and gathers a layer when it needs it
