# @package trainer.logger
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: ${output_dir}
