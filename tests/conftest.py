import functools
import gc
import importlib.util
import os
import signal

import jax
import pytest

from launcher.experiment.run import RunFolder
from launcher.trainer.offline_compile import COMPILER_MODULES
from tests.helpers import train

# Set before JAX looks for devices, here or in any process that a test starts.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Compiling takes most of the tests' time, and their models are too small to need fast code.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # an XLA that has dropped a flag aborts at it
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# Tracing makes many objects and little garbage.
gc.set_threshold(50_000)

# Under nohup, the commands that tests start would ignore SIGHUP too. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache of data and compiled programs for all tests, and never the user's own."""
    root = tmp_path_factory.getbasetemp()
    home = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    os.environ["XDG_CACHE_HOME"] = str(home)
    jax.config.update("jax_compilation_cache_dir", str(home / "launcher" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def optimized_code():
    """For the few tests that compute for longer than they compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Trains each config once, for all the tests that compare with it."""

    @functools.cache
    def trained(*overrides):
        return train(*overrides, folder=RunFolder(tmp_path_factory.mktemp("reference")))

    return trained


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no core is left alone with one of them at the end."""
    items.sort(key=lambda item: not item.getparent(pytest.File).get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu_compiler") and not importlib.util.find_spec("libtpu"):
        pytest.skip("the tpu extra is not installed")
    has_gpu_compiler = any(map(importlib.util.find_spec, COMPILER_MODULES["gpu"]))
    if item.get_closest_marker("gpu_compiler") and not has_gpu_compiler:
        pytest.skip("the gpu-compiler extra is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI installs what its tests need, so none may skip: {report.longrepr}"
    return report
