"""From JAX functions to ONNX opset 11, in the subset that PopART takes."""
