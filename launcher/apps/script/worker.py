"""A worker's side of `task=script`: it checks the user's command, and starts it."""

import itertools
import os
import shutil
from pathlib import Path

from launcher.apps.program.ranks import Environment
from launcher.apps.program.supervisor import Process
from launcher.apps.program.worker import ProgramWorker
from launcher.apps.script.command import command_to_run, refuse_missing_secrets
from launcher.apps.script.settings import ScriptSettings
from launcher.errors import InputError
from launcher.workers.attempt import Attempt
from launcher.workers.keeper import Keeper
from launcher.workers.requests import Reply, Request, Train

CODE_ENDINGS = (".py", ".sh")


class ScriptWorker(ProgramWorker):
    def prepare(self, request: Request) -> Reply:
        assert isinstance(request.config.task, ScriptSettings)
        self._origin, self._settings = request.origin, request.config.task
        is_in_place = isinstance(request, Train) or request.config.cluster.has_local_programs
        program, *words = command = [*map(self._origin.in_command, self._settings.command)]
        if is_in_place:
            refuse_missing_secrets(self._settings)
        # A word with ${ in it is filled in only at the start.
        if is_in_place and "${" not in program and shutil.which(program) is None:
            raise InputError(
                f"task.command: there is no program {program} on PATH, or it is not executable; "
                "name it as you would in a shell"
            )
        main = next((word for word in words if not word.startswith("-")), "")
        is_ours = is_in_place or not Path(main).is_absolute()
        if (
            main.endswith(CODE_ENDINGS)
            and "-c" not in words
            and "${" not in main
            and is_ours
            and not Path(main).is_file()
        ):
            raise InputError(f"task.command: there is no file {main}; check the path")
        named = [word for word in command if word.endswith(CODE_ENDINGS)]
        for module in (b.replace(".", "/") for a, b in itertools.pairwise(words) if a == "-m"):
            named += [f"{module}.py", f"{module}/__main__.py"]
        return Reply(code_files=[str(Path(w).absolute()) for w in filter(os.path.isfile, named)])

    def start(self, attempt: Attempt, keeper: Keeper, environment: Environment) -> Process:
        assert attempt.log is not None
        words = command_to_run(self._settings, attempt.request.folder.path)
        command = [*map(self._origin.in_command, words)]
        return keeper.start(command, environment, attempt.log.fileno())
