kind: piecewise  # rates from a table; learning_rate holds before its first key
