"""Where metrics go: metrics.jsonl, TensorBoard, Weights & Biases, MLflow and the terminal."""
