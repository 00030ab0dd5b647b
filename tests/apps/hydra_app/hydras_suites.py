"""Hydra's own tests for a launcher. test_plugin.py runs this file under each release of Hydra."""

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils.launcher_common_tests import IntegrationTestSuite, LauncherTestSuite

Plugins.instance()  # the suites restore Hydra's state after each test, to this


@pytest.mark.parametrize(("launcher_name", "overrides"), [("accel", [])])
class TestLauncher(LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=accel"])]
)
class TestIntegration(IntegrationTestSuite):
    pass
