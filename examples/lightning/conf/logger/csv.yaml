# @package trainer.logger
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: ${output_dir}
