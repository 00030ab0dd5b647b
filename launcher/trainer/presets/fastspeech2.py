"""From a preset of Graphcore's FastSpeech2 to our keys. Upstream counts micro batches."""

import math

from launcher.config.fields import Count, Fraction
from launcher.config.values import escaped
from launcher.errors import refuse
from launcher.trainer.presets.preset import (
    Option,
    Options,
    Preset,
    Real,
    Whole,
    choice,
    custom,
    no_effect,
    one_of,
    read_options,
)

ACTIVATIONS = {
    **{name: name for name in ("identity", "tanh", "relu", "gelu", "swish", "mish")},
    "gelu_new": "gelu_tanh",
}
SCHEDULES = {name: name.lower() for name in ("Grouped", "Interleaved", "Sequential")}
NO_COUNTERPART = "it is a setting of TensorFlow for the IPU, and PopART has none like it"


def _size(key: str) -> Option:
    return Option(None, f"task.model.{key}", kind=Whole)


def _blocks(name: str, count_key: str) -> dict[str, Option]:
    return {
        f"{name}_num_hidden_layers": _size(count_key),
        f"{name}_hidden_size": _size(f"{name}.hidden_size"),
        f"{name}_num_attention_heads": _size(f"{name}.num_heads"),
        f"{name}_intermediate_size": _size(f"{name}.ff_size"),
        f"{name}_intermediate_kernel_size": _size(f"{name}.kernel_size"),
        f"{name}_hidden_act": choice(None, f"task.model.{name}.activation", ACTIVATIONS),
    }


MODEL = {
    "vocab_size": _size("vocab_size"),
    "num_mels": Option(80, "task.model.num_mels"),
    "max_position_embeddings": _size("max_positions"),
    **_blocks("encoder", "encoder_layers"),
    **_blocks("decoder", "num_layers"),
    "hidden_dropout_prob": Option(0.2, "task.model.dropout"),
    "attention_probs_dropout_prob": Option(0.1, "task.model.attention_dropout"),
    "layer_norm_eps": Option(1e-4, "task.model.layer_norm_eps"),
    "initializer_range": Option(0.02, "task.model.init_std"),
    "duration_predictor_num_conv_layers": Option(2, "task.model.duration_predictor.num_layers"),
    "duration_predictor_filters": Option(256, "task.model.duration_predictor.filters"),
    "duration_predictor_kernel_size": Option(3, "task.model.duration_predictor.kernel_size"),
    "duration_predictor_dropout_probs": Option(0.5, "task.model.duration_predictor.dropout"),
    "variant_predictor_num_conv_layers": Option(2, "task.model.variance_predictor.num_layers"),
    "variant_predictor_filter": Option(256, "task.model.variance_predictor.filters"),
    "variant_predictor_kernel_size": Option(3, "task.model.variance_predictor.kernel_size"),
    "variant_predictor_dropout_rate": Option(0.5, "task.model.variance_predictor.dropout"),
    "use_postnet": custom(True, "task.model.postnet.num_layers"),
    "postnet_num_conv_layers": _size("postnet.num_layers"),
    "postnet_conv_filters": _size("postnet.filters"),
    "postnet_conv_kernel_size": _size("postnet.kernel_size"),
    "postnet_dropout_rate": Option(None, "task.model.postnet.dropout", kind=Real),
    "output_attentions": Option(False, "task.output_attentions"),
    "output_hidden_states": Option(False, "task.output_hidden_states"),
    "init_checkpoint": Option(None, "task.init_from", kind=str),
    "precision": Option("16", "precision", "float{}".format, one_of("16", "32")),
}

TRAINING = {
    "data_path": custom(None, "task.train_files", str),
    "generated_data": Option(False, "task.data", lambda on: "generated" if on else "files"),
    "max_seq_length": Option(135, "task.sequence_length"),
    "max_wave_length": Option(1000, "task.max_frames"),
    "parallell_io_threads": Option(4, "infeed.parallelism"),
    "train": custom(False, "inference.enabled"),
    "eval": custom(False, "inference.enabled"),
    "seed": Option(None, "seed", kind=Whole),
    "batch_size": Option(None, "batch.micro", kind=Whole),
    "gradient_accumulation_count": Option(None, "batch.accumulation", kind=Count),
    "replicas": Option(1, "batch.replicas"),
    "epochs": custom(None, "train.steps", Count),
    "steps_per_epoch": custom(None, "train.steps", Count),
    "lr_schedule": custom("exponential", "schedule", one_of("exponential", "polynomial", "cosine")),
    "base_learning_rate": Option(2e-5, "schedule.learning_rate"),
    "warmup": custom(0.1, "schedule.warmup_steps", Fraction),
    "decay_steps": Option(1000, "schedule.decay_steps"),
    "decay_date": Option(0.9, "schedule.decay_rate"),
    "loss_scaling": Option(None, "schedule.loss_scale.value", kind=Real),
    "optimizer": custom("adamw", "optimizer", one_of("adamw", "adam")),
    "beta1": Option(0.9, "optimizer.beta1"),
    "beta2": Option(0.999, "optimizer.beta2"),
    "epsilon": Option(1e-4, "optimizer.epsilon"),
    "weight_decay_rate": Option(0.0, "optimizer.weight_decay"),
    "reduction_type": Option("mean", "optimizer.reduction", kind=one_of("mean", "sum")),
    "weight_norm_clip": no_effect("it belongs to optimizer=lamb", 0, "optimizer.max_weight_norm"),
    "epochs_per_save": custom(5, "checkpoint.every_steps"),
    "steps_per_logs": custom(1, "log.every_steps"),
    "log_dir": custom(None, "output_dir", str),
    "wandb": custom(False, "log.wandb"),
    "wandb_name": custom(None, "log.wandb", str),
}

DEVICE = {
    "pipeline_schedule": choice("Interleaved", "execution_mode.schedule", SCHEDULES),
    "xla_recompute": Option(True, "execution_mode.recompute"),
    "variable_offloading": Option(True, "execution_mode.offload_optimizer"),
    "available_memory_proportion": Option(
        0.23, "hardware.memory_proportion", kind=Real | list[Real]
    ),
    "partials_type": choice("half", "hardware.half_partials", {"half": True, "float": False}),
    "stochastic_rounding": Option(True, "hardware.stochastic_rounding"),
    "fp_exceptions": Option(False, "hardware.floating_point_exceptions"),
    "scheduler": no_effect(NO_COUNTERPART),
    "recomputation_mode": no_effect(NO_COUNTERPART),
}

OPTIONS = MODEL | TRAINING | DEVICE
SPELLINGS = {"decay_rate": "decay_date", "parallel_io_threads": "parallell_io_threads"}


def translate(content: Options) -> Preset:
    preset = Preset()
    given = read_options(escaped(content), OPTIONS, SPELLINGS, preset.warnings)
    options = preset.fill(OPTIONS, given)
    preset.choices = {
        "task": "fastspeech2",
        "execution_mode": "pipeline",
        "schedule": options["lr_schedule"],
        "optimizer": options["optimizer"],
        "hardware": "ipu_pod4",
    }
    for translation in (_placement, _optimizer, _lengths, _work):
        preset.values |= translation(options)
    if not options["use_postnet"]:
        preset.values["task.model.postnet.num_layers"] = 0
    return preset


def _placement(options: Options) -> Options:
    """The first IPU ends with the first decoder block, and the second has all the rest."""
    values: Options = {"execution_mode.first_layer_device": 0, "execution_mode.heads_return": False}
    if layers := options["decoder_num_hidden_layers"]:
        values["execution_mode.layers_per_stage"] = [1, layers - 1]
    return values


def _optimizer(options: Options) -> Options:
    values: Options = {"schedule.decay_from": "start", "optimizer.bias_correction": "rate"}
    if options["lr_schedule"] == "polynomial":
        values["schedule.end_learning_rate"] = 1e-6
    if options["optimizer"] == "adam":
        return values | {"optimizer.clip_norm": None, "optimizer.weight_decay": 0.0}
    return values | {"optimizer.clip_norm": 0.5}


def _lengths(options: Options) -> Options:
    if options["eval"] and not options["train"]:
        return {}
    refuse(
        f"{name}: is missing, and has no default; add it"
        for name in ("epochs", "steps_per_epoch")
        if options[name] is None
    )

    def in_updates(micro_batches: int) -> int:
        return max(micro_batches // (options["gradient_accumulation_count"] or 1), 1)

    total = options["epochs"] * options["steps_per_epoch"]
    between_saves = in_updates(options["epochs_per_save"] * options["steps_per_epoch"])
    return {
        "train.steps": in_updates(total),
        # Upstream takes the share of the micro batches, and then counts that many updates.
        "schedule.warmup_steps": math.floor(round(options["warmup"] * total, 6)),
        "log.every_steps": in_updates(options["steps_per_logs"]),
        "checkpoint.every_steps": between_saves if options["epochs_per_save"] > 0 else None,
        "eval.every_steps": between_saves if options["epochs_per_save"] > 0 else None,
    }


def _work(options: Options) -> Options:
    values: Options = {"inference.enabled": options["eval"] and not options["train"]}
    if folder := options["data_path"]:
        values["task.train_files"] = [f"{folder}/train_utt_ids.npy"]
        values["task.eval_files"] = [f"{folder}/valid_utt_ids.npy"]
    if options["wandb"]:
        values["log.wandb"] = options["wandb_name"] or "fastspeech2"
    return values
