kind: polynomial  # from learning_rate down to end_learning_rate
