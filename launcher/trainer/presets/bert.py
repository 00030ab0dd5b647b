"""From a PopART BERT preset to our keys. Upstream's step is `batches_per_step` of ours."""

from collections.abc import Iterator

from launcher.config.schema import kinds
from launcher.config.values import escaped
from launcher.errors import InputError, refuse
from launcher.trainer.config.validation import may_change
from launcher.trainer.presets.bert_options import MODES, OPTIMIZERS, OPTIONS, SPELLINGS, TASKS
from launcher.trainer.presets.preset import Options, Preset, read_options

MODE_OPTIONS = ("execution_mode", "virtual_graph", "pipeline", "ping_pong")
HANDED_TO_THE_RUN = ("task.eval_files", "task.evaluation_script_file")
LAST_LINEAR_RATE = 1e-7
MAX_TABLE_LENGTH = 1_000_000


def translate(content: Options) -> Preset:
    warnings: list[str] = []
    given = read_options(escaped(content), OPTIONS, SPELLINGS, warnings)
    try:
        changes = read_options(given.get("validation_config") or {}, OPTIONS, SPELLINGS, warnings)
    except InputError as error:
        raise InputError(*(f"validation_config.{each}" for each in error.problems)) from None

    if given.get("no_training"):
        preset = _translated(_for_validation(given, changes))
    else:
        preset = _translated(given)
        if not any(map(given.get, ("inference", "no_validation", "no_model_save"))):
            _add_validation(preset, _translated(_for_validation(given, changes)), changes)
        elif changes:
            warnings.append("preset: validation_config has no effect: there is no validation")
    preset.warnings += warnings
    return preset


def _translated(given: Options) -> Preset:
    preset = Preset()
    options = preset.fill(OPTIONS, given)
    refuse(_problems(options))
    preset.choices = {
        "task": TASKS[options["task"]],
        "execution_mode": _mode(options),
        "schedule": "piecewise",
        "optimizer": OPTIMIZERS[options["optimizer"]],
        "hardware": "ipu_model" if options["use_ipu_model"] else "ipu_pod4",
        **({"cluster": "mpi"} if options["mpi_distributed"] else {}),
    }
    for translation in (_model, _data, _batch, _optimizer, _tables, _intervals, _device):
        preset.values |= translation(options)
    if options["global_batch_size"] and "gradient_accumulation_factor" not in given:
        del preset.values["batch.accumulation"]
    if options["training_steps"]:
        del preset.values["train.epochs"]
    if options["inference"]:
        preset.sources["task.eval_files"] = preset.sources.pop("task.train_files", [])
    return preset


def _problems(options: Options) -> Iterator[str]:
    if options["squeeze_model"]:
        yield "squeeze_model=true: is from an older version; lower encoder_start_ipu by 1 instead"
    if options["use_packed_sequence_format"]:
        yield "use_packed_sequence_format=true: such records are not read; use unpacked ones"
    if options["generated_data"] and options["synthetic_data"]:
        yield "generated_data and synthetic_data: are alternatives; keep one"
    for name in ("lr", "ls"):
        tables = f"{name}_schedule_by_step", f"{name}_schedule_by_epoch"
        if all(map(options.get, tables)):
            yield f"{' and '.join(tables)}: are alternatives; keep one"
    if options["learning_rate_function"] == "Linear":
        for name in ("training_steps", "lr_warmup_steps"):
            if (options[name] or 0) > MAX_TABLE_LENGTH:
                yield f"{name}: is past the limit of {MAX_TABLE_LENGTH:,} for a Linear schedule"


def _mode(options: Options) -> str:
    if options["pipeline"] or options["ping_pong"]:
        return "pipeline" if options["pipeline"] else "phased"
    mode = MODES[options["execution_mode"]]
    is_turned_off = options["pipeline" if mode == "pipeline" else "ping_pong"] is False
    return "sharded" if options["virtual_graph"] or is_turned_off else mode


def _model(options: Options) -> Options:
    values: Options = {"task.model.attention_bias": False}
    if options["no_dropout"]:
        values["task.model.dropout"] = 0.0
    if options["no_dropout"] or options["no_attn_dropout"]:
        values["task.model.attention_dropout"] = 0.0
    return values


def _data(options: Options) -> Options:
    files_key = "task.eval_files" if options["inference"] else "task.train_files"
    values = {"task.format": "records", files_key: options["input_files"] or None}
    if options["generated_data"] or options["synthetic_data"]:
        values["task.data"] = "generated" if options["generated_data"] else "synthetic"
        # An epoch of these is one of upstream's steps.
        factors = ("batch_size", "gradient_accumulation_factor", "replication_factor")
        micro, accumulation, replicas = map(options.__getitem__, factors)
        size = options["global_batch_size"] or micro * accumulation * replicas
        values["task.generated_examples"] = size * options["batches_per_step"]
    return values


def _batch(options: Options) -> Options:
    values: Options = {}
    if options["training_steps"]:
        values["train.steps"] = options["training_steps"] * options["batches_per_step"]
    if options["minimum_latency_inference"]:
        values |= {"inference.low_latency": True, "infeed.prefetch": 0}
    return values


def _optimizer(options: Options) -> Options:
    values = {"optimizer.clip_norm": None, "optimizer.dampening": options["dampening"]}
    if options["optimizer"] != "SGD":
        values["optimizer.epsilon"] = 1e-6  # PopART's
        values["optimizer.bias_correction"] = (
            "none" if options["optimizer"].endswith("NO_BIAS") else "moments"
        )
    pattern, factor = {
        "PRETRAINING": ("word_embedding.*", options["projection_lr_scale"]),
        "SQUAD": ("span_head.*", options["squad_lr_scale"]),
    }.get(options["task"], ("", 1))
    if factor != 1:
        values["optimizer.rate_factors"] = {pattern: factor}
    if options["continuous_pipeline_optimizer_scaling"]:
        values["execution_mode.scale_learning_rate"] = True
        values["execution_mode.scale_momentum"] = True
    return values


def _tables(options: Options) -> Options:
    values: Options = {}
    if options["learning_rate_function"] == "Linear":
        options = options | {"lr_schedule_by_step": _linear(options), "lr_schedule_by_epoch": None}
        if not options["training_steps"]:  # only the data can tell where the decay ends
            steps = options["lr_steps_per_decay_update"] * options["batches_per_step"]
            values["schedule.final_learning_rate"] = LAST_LINEAR_RATE
            values["schedule.decay_every_steps"] = steps
    for name, section in (("lr", "schedule"), ("ls", "schedule.loss_scale")):
        for unit, factor in (("step", options["batches_per_step"]), ("epoch", 1)):
            if table := options[f"{name}_schedule_by_{unit}"]:
                values[f"{section}.table"] = {key * factor: table[key] for key in sorted(table)}
                values[f"{section}.unit"] = unit
    return values


def _linear(options: Options) -> dict[int, float]:
    def spaced(keys: range, first: float, last: float) -> dict[int, float]:
        gaps = max(len(keys) - 1, 1)
        return {key: first + (last - first) * index / gaps for index, key in enumerate(keys)}

    peak, warmup = options["learning_rate"], options["lr_warmup_steps"]
    end = options["training_steps"] or warmup + 1
    decay = range(warmup, end, options["lr_steps_per_decay_update"])
    updates = range(0, warmup, options["lr_steps_per_warmup_update"])
    rise = spaced(updates, options["lr_warmup_start"], peak)
    return rise | spaced(decay, peak, LAST_LINEAR_RATE)


def _intervals(options: Options) -> Options:
    def in_updates(name: str) -> int | None:
        return max(options[name] or 0, 0) * options["batches_per_step"] or None

    values: Options = {
        "log.every_steps": (logged := in_updates("steps_per_log") or options["batches_per_step"]),
        # Upstream's default is an epoch, whose length only the data can tell.
        "log.window": in_updates("aggregate_metrics_over_steps") or logged,
        "checkpoint.every_steps": in_updates("steps_per_save"),
        "eval.every_steps": None,
    }
    return values | (
        {"checkpoint.keep_last": 0, "export": False} if options["no_model_save"] else {}
    )


def _device(options: Options) -> Options:
    reports = any(options[name] for name in ("graph_report", "execution_report", "gc_profile"))
    values: Options = {"hardware.reports": reports}
    if options["available_memory_proportion"] or options["use_default_available_memory_proportion"]:
        values["hardware.memory_proportion"] = options["available_memory_proportion"] or None
    if not options["squad_wrap_final_layer"] and options["task"] != "PRETRAINING":
        values["execution_mode.heads_return"] = False
    return values


def _for_validation(given: Options, changes: Options) -> Options:
    if any(changes.get(name) for name in MODE_OPTIONS):
        given = {name: value for name, value in given.items() if name not in MODE_OPTIONS}
    return given | changes | {"inference": True}


def _add_validation(preset: Preset, validation: Preset, changes: Options) -> None:
    """Add the validation to the preset. Its files become the run's held-out ones."""
    values, mode = preset.values, validation.choices["execution_mode"]
    values["eval.max_examples"] = 0
    values["validation.eval.max_examples"] = None
    for key in HANDED_TO_THE_RUN:
        values[key], preset.sources[key] = (
            validation.values.get(key),
            validation.sources.get(key, []),
        )
    if not changes.get("input_files"):
        values["task.eval_files"] = "${task.train_files}"

    ignored: list[str] = []
    is_new_mode = mode != preset.choices["execution_mode"]
    if is_new_mode:
        values["validation.execution_mode.kind"] = mode
    for key, value in validation.values.items():
        group, _, name = key.partition(".")
        sources = [each for each in validation.sources.get(key, ()) if each in changes]
        is_placement = name in ("layers_per_stage", "first_layer_device", "heads_return")
        if group == "execution_mode":
            applies = is_placement and name in kinds()[group][mode].model_fields
        else:
            applies = may_change(key) and key != "task.eval_files"
        differs = value != values.get(key) or (is_new_mode and group == "execution_mode")
        if not (applies or key in HANDED_TO_THE_RUN):
            ignored += sources
        elif applies and differs:
            values[f"validation.{key}"] = value
            preset.sources[f"validation.{key}"] = [f"validation_config.{n}" for n in sources]
    if ignored:
        preset.notes.append(
            f"preset: not applied in validation: {', '.join(dict.fromkeys(ignored))}"
        )
