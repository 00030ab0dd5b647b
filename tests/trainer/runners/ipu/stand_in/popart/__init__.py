"""A strict stand-in for PopART 3.4. It shows that we keep to our reading of PopART, and no more.

POPART_API names the description of the API. POPART_RECORD may name a file for each session's
options, and POPART_FAULT a fault: "memory", or "die:N" for a crash in the Nth call.
"""

# ruff: noqa: F403
import sys

if "onnx" in sys.modules:
    raise ImportError("popart has to be imported before onnx")

from .api import ENUMS
from .objects import *
from .optimizers import *
from .sessions import *

globals().update(ENUMS)
