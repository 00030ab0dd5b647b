"""Hook files, against what the real smdebug made of them."""

import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from launcher.trainer.debug import reductions
from launcher.trainer.debug.collections import plan_collections
from launcher.trainer.debug.settings import REDUCTIONS
from tests.helpers import oracle, plan, problems, shared

BUILT_IN_PATTERNS = {
    "weights": "^(?!gradient).*weight",
    "biases": "^(?!gradient).*bias",
    "gradients": "^gradient",
    "losses": "[Ll]oss_(?!input).*output",
}


def collections_of(*overrides):
    return {each.name: each for each in plan_collections(plan(*overrides).config.debug)}


def hook(parameters=None, **collections):
    listed = [{"CollectionName": n, "CollectionParameters": x} for n, x in collections.items()]
    content = {"HookParameters": parameters, "CollectionConfigurations": listed}
    Path("hook.json").write_text(json.dumps(content))
    return "debug.config=hook.json"


def test_upstreams_files_give_upstreams_steps_patterns_and_reductions():
    known, folder = oracle("hook_oracle.json"), shared("hook_configs")
    assert sorted(known["configs"]) == sorted(file.name for file in folder.iterdir())
    for file, upstream in known["configs"].items():
        if "error" in upstream:
            assert "collections.trial" in problems(f"debug.config={folder / file}")[0]
            continue
        ours = collections_of(f"debug.config={folder / file}")
        is_all = upstream["hook"]["save_all"]
        assert is_all or ours.keys() == upstream["collections"].keys(), file
        for name, expected in upstream["collections"].items():
            own, place = ours[name], (file, name)
            at_home = [BUILT_IN_PATTERNS[name]] if name in BUILT_IN_PATTERNS else []
            assert {*at_home, *own.patterns} == set(expected["include_regex"]), place
            assert sorted(own.reductions) == sorted(expected["reductions"]), place
            choices = expected["save_raw_tensor"], expected["save_shape"]
            if file == "pytorch__test_hook_save_shape.json" and name != "losses":
                choices = False, True  # upstream ignores what this file asks for
            assert (own.saves_value, own.saves_shape) == choices, place
            for mode, due in expected["modes"].items():
                steps, probes = own.steps[mode], known["probe_steps"]
                assert [n for n in range(61) if n in steps] == due["saved_0_60"], (*place, mode)
                assert [n for n in probes if n in steps] == due["saved_probes"], (*place, mode)
                assert steps.count_below(61) == len(due["saved_0_60"])


@pytest.mark.parametrize("shape", [(6,), (2, 3), (3, 1, 2)])
def test_reductions_are_upstreams_for_a_vector_however_the_tensor_is_cut(shape):
    vector = oracle("hook_oracle.json")["reductions"]["vector"]
    rows = jnp.reshape(jnp.array(vector["input"]), shape)
    by_row = [reductions.of_piece(jnp, REDUCTIONS, row) for row in rows]
    pieces = {name: np.array([row[name] for row in by_row]) for name in by_row[0]}
    for found in (pieces, reductions.on_host(REDUCTIONS, np.asarray(rows))):
        combined = {name: reductions.combined(name, found) for name in REDUCTIONS}
        assert combined == pytest.approx(vector["numpy_path"], rel=1e-6)


@pytest.mark.parametrize("written", [3, [3], "3,", " 03 ", ["3"]])
def test_steps_may_be_written_in_any_way(written):
    steps = collections_of(hook({"save_steps": written}))["losses"].steps["TRAIN"]
    assert [n for n in range(9) if n in steps] == [0, 3]


def test_what_upstream_crashes_on_or_misreads_is_mended():
    own = {"include_regex": "a{1,2}, [b,c],", "save_shape": "True", "save_raw_tensor": "false"}
    found = collections_of(hook({"TRAIN.save_interval": "7", "save_steps": ""}, own=own))["own"]
    assert found.patterns == ("a{1,2}", "[b,c]")
    assert (found.saves_shape, found.saves_value) == (True, False)
    assert (found.steps["TRAIN"].interval, found.steps["EVAL"].interval) == (7, 500)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"save_interval": 0}, "save_interval=0: "),
        ({"eval.save_interval": "-5"}, "eval.save_interval=-5: "),
        ({"save_interval": 2.9}, "save_interval=2.9: "),
        ({"include_regex": "relu("}, "is no regular expression"),
        ({"save_intervall": 3}, "did you mean save_interval?"),
        ({"dry_run": "true"}, "dry_run=true: is not supported"),
        ({"include_workers": "every"}, "include_workers=every: "),
        ({"reductions": "abs_mean_junk"}, "did you mean abs_mean?"),
    ],
)
def test_what_upstream_lets_through_is_refused_by_key(parameters, words):
    (problem,) = problems(hook(parameters))
    assert re.search(rf"hook.json: HookParameters: .*{re.escape(words)}", problem)


def test_the_variable_names_a_file_and_typed_keys_go_on_top(monkeypatch):
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", hook({"save_interval": 7}).partition("=")[2])
    assert collections_of()["losses"].steps["EVAL"].interval == 7
    assert collections_of("debug.hook.save_interval=9")["losses"].steps["EVAL"].interval == 9


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("debug=health hardware=ipu_pod4", "use debug=health_ipu"),
        ("debug.rules.overfit.ratio=2", "without debug.rules.overfit.action"),
        ("debug.collections.gradient={}", "did you mean gradients?"),
        ("debug.rules.overfit.action=stop eval.max_examples=0", "with eval.max_examples=0"),
        ("profile.steps=2 train.steps=5", "past the run's last step"),
        ("log.histograms=true log.tensorboard=false", "does nothing"),
    ],
)
def test_what_could_not_be_honoured_is_refused(overrides, words):
    (problem,) = problems(*overrides.split())
    assert words in problem
