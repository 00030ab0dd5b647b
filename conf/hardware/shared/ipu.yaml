# The keys that all IPU options share.
kind: ipu  # Graphcore IPUs
# assignment: must stay null: PopART chooses the IPUs
