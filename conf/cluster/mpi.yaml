kind: mpi  # one process for each of hardware.hosts; needs the mpi extra
mpiexec: mpiexec  # the program that starts them; the one beside Python comes before PATH
arguments: []  # more arguments for it, such as [-hosts, "a,b"]
