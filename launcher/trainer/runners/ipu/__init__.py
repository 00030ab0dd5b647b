"""The runner for Graphcore's IPUs. It hands ONNX graphs to PopART, in a process of its own."""
