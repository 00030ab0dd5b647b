"""Driver lines and keys, against what the real MITuna made of them."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import InputError
from launcher.tuning.catalog import LineReader
from launcher.tuning.exports import file_stem, perf_config_row
from launcher.tuning.problems import BatchNorm, Convolution
from tests.helpers import oracle, shared
from tests.tuning.common import SMALL, query

read = LineReader(plan=lambda words: pytest.fail(f"{words} were taken for overrides")).read


def assert_has(problem, fields):
    compared = {name: value for name, value in fields.items() if name in problem.fields}
    assert compared == {name: problem.fields[name] for name in compared}
    assert problem.fields.keys() - compared.keys() <= {"forw"}


def test_every_command_gives_the_oracles_fields_and_keys():
    known = oracle("miopen/oracle.json")["commands"]
    lines = shared("miopen/commands.txt").read_text().splitlines()
    for line, expected in zip(lines, known, strict=True):
        fields = expected.get("expanded_fields", expected["importer"])
        if "error" in fields:
            with pytest.raises(InputError):
                read(line)
            continue
        problems = read(line)
        for problem in problems:
            assert_has(problem, fields)
            assert read(problem.line) == [problem]
        assert problems[0].line == expected.get("canonical", problems[0].line)
        keys = {each.direction: each.key for each in problems if each.key}
        assert keys == expected.get("derived_keys", {}), line


def test_every_key_gives_the_oracles_fields_and_row():
    known = oracle("miopen/oracle.json")
    for expected in known["keys"]:
        (problem,) = read(f"{expected['key']}=Solver:1,2")
        assert_has(problem, expected["importer"])
        assert perf_config_row(problem) == expected["perf_db_config_row"]
        assert problem.key.replace("-NHWC-NHWC", "") == expected["key"]
    for each in (each for each in known["export_file_names"] if not each["filename"]):
        assert file_stem(each["arch"], each["num_cu"]) == Path(each["kern_db"]).stem


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-H abc", "-H abc: should be a whole number"),
        ("-p -1", "-p -1: should be a whole number"),
        ("-g 3", "does not divide the channels"),
        ("-n", "-n: has no value"),
        ("--batch 3", "did you mean --batchsize?"),
        ("-I NHWC -O NCHW", "NCHW and NHWC differ"),
        ("-y 9", "leaves no output"),
        ("-u 0", "--conv_stride_h 0"),
    ],
)
def test_what_upstream_imports_unchecked_is_refused(flags, words):
    with pytest.raises(InputError, match=words.replace("?", r"\?")):
        read(f"{SMALL} {flags}")


@given(
    st.sampled_from(["conv", "convint8", "bnorm", "pool"]),
    st.lists(
        st.tuples(
            st.sampled_from([*Convolution.SHORT_FLAGS, *BatchNorm.SHORT_FLAGS]),
            st.sampled_from([*"01234", "trans", "same", "NDHWC", "nhwc", "²", "9" * 30]),
        ),
        max_size=6,
    ),
    st.text("0123456789-x_g", max_size=3),
)
def test_any_line_is_refused_or_reads_back(command, flags, noise):
    with contextlib.suppress(InputError):
        for problem in read(
            " ".join(["MIOpenDriver", command, *(x for pair in flags for x in pair)])
        ):
            assert read(problem.line) == [problem]
            if problem.key:
                assert read(problem.key)[0].key == problem.key
                read(problem.key[:4] + noise + problem.key[5:])


def test_a_file_as_people_save_it_and_a_bad_line_among_good_ones(tune):
    lines = [
        "My layers",
        "",
        "# a comment",
        f"{SMALL} -F 1",
        f"{SMALL.replace('conv', 'CONV')} -F 3",
    ]
    Path("saved.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    printed = tune("import-configs", "-f", "saved.txt", "-t", "mine", status=2)
    assert "New configs added: 2" in printed and "saved.txt, line 1: My layers: is no" in printed
    assert query("SELECT count(*) FROM tag") == [(2,)]


@pytest.mark.parametrize("name", ["old_gfx90a68.HIP.fdb.txt", "exported_gfx90a68.HIP.fdb.txt"])
def test_both_forms_of_a_find_database_import(name, tune):
    file = shared(f"miopen/{name}")
    count = len(file.read_text().splitlines())
    assert f"added: {count}\n" in tune("import-configs", "-f", file, "-t", "real")
