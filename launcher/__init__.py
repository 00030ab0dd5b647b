"""The public Python API: what a task of your own needs, and the reader of saved tensors.

Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.errors import InputError
    from launcher.tasks.dropout import Dropout
    from launcher.tasks.protocol import Task, Workspace
    from launcher.trackers.tracker import Tracker
    from launcher.trainer.debug.trial import StepUnavailable, TensorUnavailable, create_trial

__all__ = [
    "Dropout",
    "InputError",
    "StepUnavailable",
    "Task",
    "TensorUnavailable",
    "Tracker",
    "Workspace",
    "create_trial",
]

# Imported on first use, so that planning never pays for JAX.
_HOMES = {
    "Dropout": "launcher.tasks.dropout",
    "InputError": "launcher.errors",
    "Task": "launcher.tasks.protocol",
    "Tracker": "launcher.trackers.tracker",
    "Workspace": "launcher.tasks.protocol",
    **dict.fromkeys(
        ["create_trial", "StepUnavailable", "TensorUnavailable"], "launcher.trainer.debug.trial"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    if _HOMES[name].startswith(("launcher.tasks.", "launcher.trainer.")):
        from launcher.distribution import has_trainer
        from launcher.errors import needs_extra

        if not has_trainer():
            raise ImportError(f"launcher.{name} {needs_extra('trainer')}")
    return getattr(import_module(_HOMES[name]), name)
