"""From a task's examples to blocks of rows on the devices, as the infeed plan says."""
