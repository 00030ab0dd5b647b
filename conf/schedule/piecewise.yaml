kind: piecewise  # rates from a table; learning_rate holds before its first key
table: null  # such as {0: 1.0e-4, 100: 1.0e-3}
unit: step  # what the table's keys count: step or epoch
interpolate: false  # true draws straight lines between the entries
final_learning_rate: null  # go from the last entry to this in a straight line, by the end of the run
decay_every_steps: 1  # steps for which each rate on that line is held
warmup_fraction: null  # warm up over this share of the run
