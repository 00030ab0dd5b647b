"""Whatever a file holds, it is read or refused in words."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.config.compose import Composer
from launcher.config.sources import read_flat_yaml
from launcher.config.values import leaves
from launcher.errors import InputError
from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.mrpc.pairs import read_pairs
from launcher.tasks.preparing import InvalidItems
from launcher.tasks.squad.questions import read_questions
from launcher.trainer.debug.settings import CollectionSettings, HookSettings
from tests.helpers import plan, problems, shared

quickly = settings(deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))

SCALARS = st.one_of(
    st.sampled_from(
        [None, True, 0, 1, -1, 2, 3, 2**31, 10**30, 0.5, 1e300, "", "1", "true", "1,2"]
    ),
    st.text(max_size=4),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("01a", max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def planned(*overrides):
    with contextlib.suppress(InputError):
        json.dumps(plan(*overrides).to_json())


@quickly
@given(st.data())
def test_a_preset_with_any_value_for_any_option(data):
    files = sorted(
        [*shared("bert_presets").glob("*.json"), *shared("fastspeech2_presets").glob("*.json")]
    )
    content = json.loads(data.draw(st.sampled_from(files)).read_bytes())
    content = {
        key: value for key, value in content.items() if not key.endswith(("_file", "_files"))
    }
    content |= data.draw(st.dictionaries(st.sampled_from(sorted(content)), VALUES, max_size=2))
    # Presets are kept by their path once they are read.
    (file := Path(f"{abs(hash(json.dumps(content)))}.json")).write_text(json.dumps(content))
    planned(f"preset={file}")


@quickly
@given(
    st.dictionaries(
        st.sampled_from([*HookSettings.model_fields, "eval.save_steps"]), VALUES, max_size=2
    ),
    st.sampled_from(["weights", "own", "a.b", "${x}"]) | VALUES,
    st.dictionaries(st.sampled_from([*CollectionSettings.model_fields]), VALUES, max_size=2)
    | VALUES,
)
def test_a_hook_file_with_any_values(hook, name, own):
    listed = [{"CollectionName": name, "CollectionParameters": own}]
    Path("hook.json").write_text(
        json.dumps({"HookParameters": hook, "CollectionConfigurations": listed})
    )
    planned("debug.config=hook.json")


@settings(quickly, max_examples=400)
@given(st.data())
def test_any_key_with_any_override(data):
    keys = [key for key, _ in leaves(plan().config.to_values()) if key != "task.init_from"]
    values = [
        "0",
        "-1",
        "1e400",
        "nan",
        "2147483647",
        "null",
        "true",
        "[]",
        "[[1]]",
        "{}",
        "{a:1}",
        "''",
        "${seed}",
        "${a",
    ]
    key, value = data.draw(st.sampled_from(keys)), data.draw(st.sampled_from(values))
    planned(f"{data.draw(st.sampled_from(['', '', '+', '~']))}{key}={value}")


@quickly
@given(
    st.lists(
        st.sampled_from(
            [
                b"\t",
                b"\n",
                b"\r",
                b'"',
                b"1",
                b"a",
                b": ",
                b"- ",
                b"&a ",
                b"*a",
                b"[",
                b"\xff",
                b"\0",
                b"[UNK]",
                b"index",
            ]
        ),
        max_size=14,
    )
)
def test_text_formats_with_any_bytes(pieces):
    (file := Path("any")).write_bytes(b"".join(pieces))
    for read in (
        read_flat_yaml,
        Vocabulary.read,
        lambda x: list(read_pairs(x, True, InvalidItems("row", True))),
    ):
        with contextlib.suppress(InputError):
            read(file)


@quickly
@given(
    st.sampled_from(
        [
            "data",
            "paragraphs",
            "context",
            "qas",
            "id",
            "question",
            "answers",
            "text",
            "answer_start",
        ]
    ),
    VALUES,
)
def test_squad_with_any_value_anywhere(key, value):
    def one(**fields):
        return fields | ({key: value} if key in fields else {})

    question = one(id="q", question="Who?", answers=[one(text="A", answer_start=0)])
    content = one(data=[one(paragraphs=[one(context="A cat.", qas=[question])])])
    Path("any.json").write_text(json.dumps(content))
    with contextlib.suppress(InputError):
        read_questions([Path("any.json")], True, InvalidItems("question", False))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: " + "[" * 100_000, "32 levels|nesting depth"),
        ("a: " + "1" * 2**20, "may have 1.00 MiB"),
        ("a: &a [*a]", "over 20,000 values"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "over 20,000 values",
        ),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(32)),
            "32 levels",
        ),
        ("a: " + "${oc.select:" * 200 + "b" + "}" * 200, "32 levels"),
        ("a0: 1\n" + "".join(f"a{n + 1}: ${{.a{n}}}\n" for n in range(900)), "32 keys in a row"),
        (
            "a0: x\n" + "".join(f"a{n + 1}: ${{.a{n}}}${{schedule.a{n}}}\n" for n in range(30)),
            "20,000 in all",
        ),
        (
            "a:\n- x\n" + "".join(f"- ${{.{n}}}${{schedule.a[{n}]}}\n" for n in range(30)),
            "20,000 in all",
        ),
        ("defaults: [own]", "a file includes itself"),
    ],
    ids=[
        *("deep", "large", "circular", "doubling", "deep by aliases", "deep interpolation"),
        *("chain", "doubling interpolation", "doubling in a list", "circular defaults"),
    ],
)
def test_a_config_past_the_limits_is_refused(text, words):
    Path("conf/schedule").mkdir(parents=True)
    Path("conf/schedule/own.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        Composer(["conf"]).compose(["schedule=own"], [])


@pytest.mark.parametrize("key", ["preset", "debug.config"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("[" * 90_000 + "]" * 90_000, "32 levels"),
        (" " * (2**20 + 1), "has 1,048,577 bytes"),
        ('{"seed": ' + "1" * 5000 + "}", "thousands of digits"),
    ],
    ids=["deep", "too deep to read", "large", "long number"],
)
def test_a_preset_or_hook_file_past_the_limits_is_refused(key, text, words):
    Path("own.json").write_text(text)
    assert words in problems(f"{key}=own.json")[0]


def test_a_circle_of_interpolations_is_named_as_one():
    found = problems("seed=${log.window}", "log.window=${seed}", "train.steps=${seed}")
    assert [("Recursive" in problem) for problem in found] == [True] * 3


def test_an_override_past_the_limits_is_refused():
    assert "32 levels" in problems("task.frozen=" + "[" * 2000 + "]" * 2000)[0]
