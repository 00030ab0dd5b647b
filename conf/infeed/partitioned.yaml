kind: partitioned  # one host cuts the micro batch of the only replica across its devices
