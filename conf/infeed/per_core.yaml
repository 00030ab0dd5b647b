kind: per_core  # every host builds a slice of a micro batch for each of its devices
