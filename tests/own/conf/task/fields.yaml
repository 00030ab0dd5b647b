_target_: own_tasks.Fields
odd: null
