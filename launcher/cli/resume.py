"""`launcher resume FOLDER [overrides]`."""

from collections.abc import Sequence

from launcher.cli.arguments import add_continuing_flags, folder_parser
from launcher.cli.execute import execute
from launcher.config.app_command import read_command, split_at_dashes
from launcher.config.fields import Key
from launcher.config.schema import keys_with
from launcher.errors import InputError
from launcher.launch.preparing import prepare_resume
from launcher.launch.resuming import Changes


def main(words: Sequence[str]) -> int:
    return resume(words)


def resume(words: Sequence[str], stop_after_steps: int | None = None) -> int:
    parser = folder_parser("resume", "Continue what is unfinished, from its newest checkpoint.")
    parser.add_argument(
        "overrides", nargs="*", help=f"changes to {', '.join(keys_with(Key.RESUMABLE))}"
    )
    add_continuing_flags(parser)
    own, following = split_at_dashes(words)
    arguments = parser.parse_intermixed_args(own)
    for_the_app = read_command(following or (), has_program=False)
    if for_the_app.words:
        raise InputError(f"{for_the_app.words[0]}: in a resume, only the app's overrides follow --")

    changes = Changes([*arguments.overrides, *for_the_app.lines], arguments.adopt, stop_after_steps)
    command = ["launcher", "resume", *words]
    return execute(prepare_resume(arguments.folder, changes, command, arguments.failed)).status
