"""The package versions of the Python environments that a launch runs in."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

# By an environment's folder, each of its packages as "name-version".
Packages = dict[str, list[str]]


def installed_packages(programs: Iterable[str]) -> Packages:
    """Those of the launcher's environment, and of the ones that these programs belong to."""
    found = filter(None, map(shutil.which, set(programs)))
    prefixes = {Path(sys.prefix), *(Path(program).absolute().parent.parent for program in found)}
    listed = {
        str(prefix): sorted(x.stem for x in prefix.glob("lib/python*/*-packages/*.dist-info"))
        for prefix in sorted(prefixes)
    }
    return {prefix: names for prefix, names in listed.items() if names}
