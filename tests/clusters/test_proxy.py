"""The processes of a run meet directly, whatever proxy they inherit."""

import socket

import pytest

from tests.helpers import LINE, launcher, needs, only_run


@pytest.mark.slow
def test_an_inherited_proxy_is_not_asked_for_the_coordinator(monkeypatch):
    needs("mpi4py")
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.invalid")
        done = launcher(*LINE, "name=x", "train.steps=2", "cluster=mpi", "hardware.hosts=2")
        silent_proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent_proxy.accept()
    assert only_run("x").status().state == "finished"
    assert "detected proxy" not in only_run("x").log_file.read_text() + done.stderr
