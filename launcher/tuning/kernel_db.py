"""Reading the kernel database of compiled programs."""

import hashlib
import json
import sqlite3
from contextlib import closing
from pathlib import Path

from launcher.errors import InputError, refuse_newer_format
from launcher.tuning.environment import Environment
from launcher.tuning.exports import FORMAT_VERSION, kernel_names
from launcher.tuning.problems import Problem
from launcher.tuning.solvers import Params


class KernelDatabase:
    """Loading a program runs code from the file, so it is done only on request."""

    def __init__(self, file: Path, environment: Environment) -> None:
        self._environment, self._programs = environment, {}
        columns = "kernel_name, kernel_args, kernel_blob, kernel_hash, environment"
        try:
            with closing(
                sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)
            ) as stored:
                (version,) = stored.execute("PRAGMA user_version").fetchone()
                refuse_newer_format(file, version, FORMAT_VERSION)
                rows = stored.execute(f"SELECT {columns} FROM kern_db").fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{file}: {error}; name a file from export-db --kern_db") from None
        for name, arguments, blob, digest, made_in in rows:
            if differences := [*Environment(**json.loads(made_in)).differences_from(environment)]:
                raise InputError(f"{file}: is for another session, whose {differences[0]}")
            if hashlib.sha256(blob).hexdigest() != digest:
                raise InputError(f"{file}: {name} for {arguments} is damaged; export it again")
            self._programs[name, arguments] = blob

    def program(self, problem: Problem, solver: str, params: Params) -> bytes | None:
        names = kernel_names(problem.key or "", solver, params, self._environment)
        return self._programs.get(names)
