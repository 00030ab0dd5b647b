_target_: own_tasks.Line
size: 64
dropout: 0.2
poison: null
pause_seconds: 0
fault: null
