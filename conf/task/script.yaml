_target_: script  # any program, in place of a JAX task
command: ???  # a list of words, or one line that is split as a shell would; no shell runs it
args: {}  # free-form, such as task.args.lr=0.1; they follow the command
args_as_typed: {}  # filled in by the launcher: the text of arguments such as 1e-3, which is passed as it stands
arg_style: flags  # flags gives --lr=0.1, and hydra gives lr=0.1
grace_seconds: 60.0  # the time from SIGTERM to SIGKILL when the run is stopped
