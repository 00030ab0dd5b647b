import os

import pytest


@pytest.fixture(autouse=True)
def own_environment():
    """Composing moves secrets into the environment."""
    before = dict(os.environ)
    yield
    for name in set(os.environ) - set(before):
        if name.startswith("LAUNCHER_SECRET_"):
            del os.environ[name]
