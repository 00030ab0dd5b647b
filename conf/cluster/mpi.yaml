kind: mpi  # one process for each of hardware.hosts; needs the mpi extra
mpiexec: null  # the program that starts them; null stays on this machine and opens no port
arguments: []  # more arguments for that program, such as [-hosts, "a,b"]
