kind: cosine  # half a cosine, from learning_rate down to end_learning_rate
