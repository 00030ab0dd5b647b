kind: sharded  # the layers are spread over devices, which take turns on each micro batch
layers_per_stage: null  # one number, or a list such as [2, 4, 3]; null balances the layers
stages: null  # how many devices to balance them over; null follows from the hardware, and is 2 on a CPU
first_layer_device: null  # the embeddings get the devices before it; null is 0, but on an IPU one for each, up to 2
heads_return: null  # IPU: the heads go back to the embeddings' IPUs; null is true, except in inference with no ties
