"""The options of Graphcore's PopART BERT, with their defaults and their keys here."""

import operator
from typing import Annotated, Any

from pydantic import BeforeValidator

from launcher.config.fields import Count, Index, listed
from launcher.trainer.presets.preset import Option, Real, Whole, choice, custom, no_effect, one_of

Counts = Annotated[list[Index], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
Table = dict[Index, Real]
OPPOSITE = operator.not_

ACTIVATIONS = {"Gelu": "gelu", "SGelu": "gelu_sigmoid", "LRelu": "leaky_relu", "Relu": "relu"}
POSITIONS = {"DEFAULT": "random", "SIMPLIFIED": "cosine", "TRANSFORMER": "sinusoid"}
LOOKUPS = {"NONE": "none", "WORD": "words", "ALL": "all", "MERGE": "merged"}
MODES = {"DEFAULT": "sharded", "PIPELINE": "pipeline", "PHASED": "phased", "PINGPONG": "phased"}
TASKS = {"PRETRAINING": "bert_pretraining", "SQUAD": "squad", "MRPC": "mrpc"}
LEVELS = {name: name.lower() for name in ("DEBUG", "INFO", "WARNING", "ERROR")}
OPTIMIZERS = {
    "SGD": "sgd",
    **dict.fromkeys(["ADAM", "ADAM_NO_BIAS"], "adamw"),
    **dict.fromkeys(["LAMB", "LAMB_NO_BIAS"], "lamb"),
}

MODEL = {
    "task": custom("PRETRAINING", "task", one_of(*TASKS)),
    "num_layers": Option(2, "task.model.num_layers"),
    "hidden_size": Option(768, "task.model.hidden_size"),
    "attention_heads": Option(12, "task.model.num_heads"),
    "ff_size__": Option(None, "task.model.ff_size", kind=Whole),
    "vocab_length": Option(30400, "task.model.vocab_size"),
    "max_positional_length": Option(512, "task.model.max_positions"),
    "positional_embedding_init_fn": choice("DEFAULT", "task.model.position_init", POSITIONS),
    "activation_type": choice("Gelu", "task.model.activation", ACTIVATIONS),
    "relu_leak": Option(0.1, "task.model.relu_leak"),
    "layer_norm_eps": Option(0.001, "task.model.layer_norm_eps"),
    "dropout_prob": Option(0.1, "task.model.dropout"),
    "no_dropout": custom(False, "task.model.dropout"),
    "attn_dropout_prob": Option(0.1, "task.model.attention_dropout"),
    "no_attn_dropout": custom(False, "task.model.attention_dropout"),
    "no_mask": Option(False, "task.model.mask_padding", OPPOSITE),
    "update_embedding_dict": Option(True, "task.model.train_word_lookup"),
    "no_cls_layer": Option(False, "task.mlm_transform", OPPOSITE),
    "projection_bias": Option(False, "task.mlm_bias"),
    "host_embedding": choice("NONE", "task.host_embedding", LOOKUPS),
    "popart_dtype": choice("FLOAT16", "precision", {"FLOAT16": "float16", "FLOAT": "float32"}),
    "tf_checkpoint": Option(None, "task.init_from", kind=str),
    "onnx_checkpoint": Option(None, "task.init_from", kind=str),  # the later entry wins
}

DATA = {
    "input_files": custom(None, "task.train_files", Annotated[list[str], BeforeValidator(listed)]),
    "sequence_length": Option(128, "task.sequence_length"),
    "mask_tokens": Option(20, "task.mask_tokens"),
    "vocab_file": Option(None, "task.vocab_file", kind=str),
    "do_lower_case": Option(False, "task.lowercase"),
    "duplication_factor": Option(1, "task.duplication_factor"),
    "epochs_to_cache": Option(0, "task.epochs_in_memory"),
    "generated_data": custom(False, "task.data"),
    "synthetic_data": custom(False, "task.data"),
    "shuffle": Option(False, "train.shuffle"),
    "no_drop_remainder": Option(False, "train.drop_remainder", OPPOSITE),
    "overwrite_cache": Option(False, "rebuild_cache"),
    "squad_evaluate_script": Option(None, "task.evaluation_script_file", kind=str),
}

TRAINING = {
    "batch_size": Option(1, "batch.micro"),
    "gradient_accumulation_factor": Option(1, "batch.accumulation"),
    "replication_factor": Option(1, "batch.replicas"),
    "batches_per_step": Option(250, "batch.device_iterations", kind=Count),
    "epochs": Option(35, "train.epochs", kind=Real),
    "seed": Option(1984, "seed"),
    "learning_rate": Option(0.0008, "schedule.learning_rate"),
    "lr_schedule_by_step": custom(None, "schedule.table", Table),
    "lr_schedule_by_epoch": custom(None, "schedule.table", Table),
    "loss_scaling": Option(4.0, "schedule.loss_scale.value"),
    "ls_schedule_by_step": custom(None, "schedule.loss_scale.table", Table),
    "ls_schedule_by_epoch": custom(None, "schedule.loss_scale.table", Table),
    "continue_training_from_epoch": Option(0, "schedule.start_epoch"),
    "momentum": Option(0.984375, "optimizer.momentum"),
    "dampening": custom(None, "optimizer.dampening", Real),
    "velocity_scaling": Option(1.0, "optimizer.velocity_scaling"),
    "weight_decay": Option(0.0, "optimizer.weight_decay"),
    "projection_lr_scale": custom(1.0, "optimizer.rate_factors"),
    "squad_lr_scale": custom(1.0, "optimizer.rate_factors"),
}

LAYOUT = {
    "execution_mode": custom("DEFAULT", "execution_mode", one_of(*MODES)),
    "virtual_graph": custom(None, "execution_mode", bool),
    "pipeline": custom(None, "execution_mode", bool),
    "ping_pong": custom(None, "execution_mode", bool),
    "layers_per_ipu": Option(
        [2], "execution_mode.layers_per_stage", lambda x: x[0] if len(x) == 1 else x, Counts
    ),
    "encoder_start_ipu": Option(2, "execution_mode.first_layer_device"),
    "squeeze_model": custom(False, "execution_mode.first_layer_device"),
    "pipeline_lr_scaling": Option(False, "execution_mode.scale_learning_rate"),
    "pipeline_lr_scaling_offset": Option(0.25, "execution_mode.learning_rate_offset"),
    "pipeline_momentum_scaling": Option(False, "execution_mode.scale_momentum"),
    "pipeline_momentum_scaling_offset": Option(0.1, "execution_mode.momentum_offset"),
    "pipeline_dampening_scaling_offset": Option(None, "execution_mode.dampening_offset", kind=Real),
    "mpi_distributed": custom(False, "cluster"),
    "mpi_size": no_effect("MPI itself tells the size; see hardware.hosts", 1, "hardware.hosts"),
    "mpi_rank": no_effect("MPI itself tells the rank; see cluster=mpi", 0, "cluster"),
}

RUNNING = {
    "inference": Option(False, "inference.enabled"),
    "no_training": custom(False, "inference.enabled"),
    "epochs_inference": Option(1, "inference.passes"),
    "low_latency_inference": Option(False, "inference.low_latency"),
    "realtime_scheduler": Option(False, "inference.realtime"),
    "inference_lm_perplexity": Option(False, "task.perplexity"),
    "no_validation": custom(False, "validation"),
    "validation_config": custom(None, "validation", dict[str, Any]),
    "steps_per_log": custom(1, "log.every_steps"),
    "aggregate_metrics_over_steps": custom(None, "log.window", Whole),
    "log_level": choice("INFO", "log.level", LEVELS | {"CRITICAL": "error"}),
    "steps_per_save": custom(-1, "checkpoint.every_steps"),
    "epochs_per_save": Option(-1, "checkpoint.every_epochs", lambda n: n if n > 0 else None),
    "no_model_save": custom(False, "checkpoint.keep_last"),
    "checkpoint_dir": custom("ckpts", "output_dir"),
    "log_dir": custom("logs", "output_dir"),
    "squad_results_dir": custom("squad_results", "output_dir"),
    "config": custom(None, "preset", str),
}

POPART = {
    "use_ipu_model": custom(False, "hardware"),
    "ipu_model_version": Option(None, "hardware.model_version", kind=str),
    "stochastic_rounding": Option(False, "hardware.stochastic_rounding"),
    "floating_point_exceptions": Option(False, "hardware.floating_point_exceptions"),
    "enable_half_partials": Option(False, "hardware.half_partials"),
    "max_matmul_memory": Option(40000, "hardware.memory_proportion", lambda size: size / 2**18),
    "use_default_available_memory_proportion": custom(False, "hardware.memory_proportion"),
    "split_linear_layers": Option(False, "hardware.serialize_matmuls"),
    "projection_serialization_steps": Option(5, "hardware.projection_slices"),
    "no_outlining": Option(False, "hardware.outlining", OPPOSITE),
    "disable_fully_connected_pass": Option(False, "hardware.fully_connected_pass", OPPOSITE),
    "max_copy_merge_size": Option(
        -1, "hardware.max_copy_merge_size", lambda size: size if size > 0 else None
    ),
    "internal_exchange_optimisation_target": Option(None, "hardware.exchange_target", kind=str),
    "group_host_syncs": Option(False, "hardware.group_host_syncs"),
    "variable_weights_inference": Option(False, "hardware.constant_weights", OPPOSITE),
    "synthetic_data_initializer": Option("random_normal", "hardware.synthetic_fill"),
    "engine_cache": Option(None, "hardware.engine_cache", bool, str),
    "graph_report": custom(None, "hardware.reports", str),
    "execution_report": custom(None, "hardware.reports", str),
    "gc_profile": custom(False, "hardware.reports"),
    "report_hw_cycle_count": Option(False, "hardware.cycle_count"),
    "split_transformer": Option(False, "hardware.split_layers"),
    "num_attention_splits": Option(1, "hardware.attention_slices"),
    "num_ffwd_splits": Option(1, "hardware.feed_forward_slices"),
    "embedding_serialization_vocab_steps": Option(1, "hardware.embedding_slices"),
    "batch_serialize": Option(1, "hardware.batch_slices"),
    "num_io_tiles": Option(0, "hardware.io_tiles"),
    "replicated_weight_sharding": Option(False, "hardware.shard_weights"),
}

REDUCTIONS = {"Sum": "sum", "Mean": "mean", "RunningMean": "mean"}
LATER_TUNING = "it tunes the memory of a later version's hand-built graph"

OF_OTHER_VERSIONS = {
    "global_batch_size": Option(None, "batch.global_size", kind=Whole),
    "training_steps": custom(None, "train.steps", Count),
    "optimizer": custom("SGD", "optimizer", one_of(*OPTIMIZERS)),
    "beta1": Option(0.9, "optimizer.beta1"),
    "beta2": Option(0.999, "optimizer.beta2"),
    "gradient_reduction_type": choice("Sum", "optimizer.reduction", REDUCTIONS),
    "learning_rate_function": custom("Scheduled", "schedule.table", one_of("Scheduled", "Linear")),
    "lr_warmup_steps": custom(0, "schedule.table", Index),
    "lr_warmup_start": custom(1e-7, "schedule.table"),
    "lr_steps_per_warmup_update": custom(1, "schedule.table", Count),
    "lr_steps_per_decay_update": custom(1, "schedule.table", Count),
    "continuous_pipeline_optimizer_scaling": custom(False, "execution_mode.scale_learning_rate"),
    "optimizer_state_offchip": Option(False, "execution_mode.offload_optimizer"),
    "recompute_checkpoint_every_layer": Option(None, "execution_mode.recompute", kind=bool),
    "squad_wrap_final_layer": custom(True, "execution_mode.heads_return"),
    "minimum_latency_inference": custom(False, "infeed.prefetch"),
    "replicated_tensor_sharding": Option(False, "hardware.shard_optimizer"),
    "use_half_optimizer_state": Option(False, "hardware.half_optimizer_state"),
    "available_memory_proportion": custom(None, "hardware.memory_proportion", list[Real] | Real),
    "use_packed_sequence_format": custom(False, "task.format"),
    "max_sequences_per_pack": no_effect("records of several sequences are not read"),
    "disable_attention_dropout_bwd": no_effect(LATER_TUNING, False),
    "split_qkv": no_effect(LATER_TUNING, False),
    "layers_per_phase": no_effect(LATER_TUNING, 1),
    "activation_io_schedule": no_effect(LATER_TUNING),
    "reduce_stack_size": no_effect("upstream has dropped it"),
    "custom_ops": no_effect("upstream has dropped it"),
    "num_ipus": no_effect("the number of IPUs follows from the placement"),
}

OPTIONS = MODEL | DATA | TRAINING | LAYOUT | RUNNING | POPART | OF_OTHER_VERSIONS

SPELLINGS = {
    "micro_batch_size": "batch_size",
    "device_iterations": "batches_per_step",
    "checkpoint_output_dir": "checkpoint_dir",
    "aggregate_epochs_over_steps": "aggregate_metrics_over_steps",
    "ff_size": "ff_size__",
    "dtype": "popart_dtype",
}
