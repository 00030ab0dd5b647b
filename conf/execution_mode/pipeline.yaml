kind: pipeline  # the layers are spread over devices, which work on several micro batches at once
