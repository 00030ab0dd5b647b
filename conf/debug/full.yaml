# Health, with figures of every tensor, whole weights and gradients now and then, and float checks.
defaults:
  - health
  - _self_

float_checks: true  # they cost nothing until a run diverges
hook:
  save_all: true  # inputs, block outputs and optimizer state too
  reductions: [min, max, mean, std, abs_mean, l2_norm]  # of every tensor
  eval:
    end_step: 1  # the first held-out batch
collections:
  whole:
    include_regex: ['^(?!optimizer/|input/).*(weight|bias)']  # parameters and their gradients
    save_raw_tensor: true  # twice the size of the model
    save_interval: 1000  # so not too often
    eval:
      end_step: 0  # the weights are those of the training
    predict:
      end_step: 0  # likewise
