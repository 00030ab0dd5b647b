import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.cli import logs
from launcher.experiment import files
from tests.helpers import frozen_run, script


@settings(deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(st.text("ab\n", max_size=30), st.integers(0, 12))
def test_the_last_lines_are_found_across_blocks(tmp_path, monkeypatch, text, count):
    monkeypatch.setattr(files, "BLOCK_BYTES", 4)
    (file := tmp_path / "log").write_text(text)
    expected = text.splitlines(keepends=True)[-count:] if count else []
    assert files.last_lines_text(file, count) == "".join(expected)


@pytest.mark.parametrize("flags", [[], ["--follow"]])
def test_the_end_of_a_huge_log_is_shown_without_reading_the_rest(flags, capsys):
    run = frozen_run(*script(""))
    with run.log_file.open("wb") as log:
        log.seek(2**40)  # a terabyte of holes, which no test could wait for
        log.write(b"\none\ntwo\nunfinished")
    logs.main([str(run.path), "-n", "2", *flags])
    run.log_file.unlink()
    assert capsys.readouterr().out == "two\nunfinished\n"


def test_a_whole_log_is_streamed(capfd):
    run = frozen_run(*script(""))
    run.log_file.write_text(text := "日本語 line\n" * 1_000_000, encoding="utf-8")
    tracemalloc.start()
    logs.main([str(run.path)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 4
    assert capfd.readouterr().out == text
