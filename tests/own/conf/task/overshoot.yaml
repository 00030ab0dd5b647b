_target_: drifting_tasks.Overshoot
