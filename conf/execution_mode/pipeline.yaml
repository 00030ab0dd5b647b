kind: pipeline  # the layers are spread over devices, which work on several micro batches at once
layers_per_stage: null  # one number, or a list such as [2, 4, 3]; null balances the layers
stages: null  # how many devices to balance them over; null follows from the hardware, and is 2 on a CPU
first_layer_device: null  # the embeddings get the devices before it; null is 0, but on an IPU one for each, up to 2
heads_return: null  # IPU: the heads go back to the embeddings' IPUs; null is true, except in inference with no ties
schedule: interleaved  # interleaved, grouped (all forward passes first) or sequential (no overlap)
recompute: true  # keep only each layer's input, and redo the layer in the backward pass
scale_learning_rate: false  # give earlier stages a smaller rate
learning_rate_offset: 0.25  # the factor on the rate at stage 0
scale_momentum: false  # give earlier stages more momentum and dampening; needs optimizer=sgd
momentum_offset: 0.1  # the factor on 1 - momentum at stage 0
dampening_offset: null  # the factor on 1 - dampening at stage 0; null is momentum_offset
