kind: replicated  # every replica holds the whole model on one device
length_buckets: []  # such as [128, 192, 256]: squad and mrpc cut each micro batch's padding down to one of these lengths
