kind: sharded  # the layers are spread over devices, which take turns on each micro batch
