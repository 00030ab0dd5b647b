kind: single_host  # the first host builds all rows; in evaluation, the last one does
