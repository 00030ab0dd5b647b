kind: per_host  # every host builds the rows of its own replicas
