"""`launcher plan [overrides]`."""

import json
from collections.abc import Sequence

from launcher.cli.arguments import config_parser, origin_of, plan_overrides
from launcher.config.compose import Composer


def main(words: Sequence[str]) -> int:
    parser = config_parser("launcher plan", "Check and show what would run. Nothing is written.")
    parser.add_argument("--json", action="store_true", help="print one JSON object per run")
    arguments = parser.parse_intermixed_args(words)
    if arguments.help:
        parser.print_help()
        return 0

    composer = Composer(origin_of(arguments).config_dirs, arguments.config_name)
    plan = plan_overrides(composer, arguments.overrides)
    if arguments.json:
        print(json.dumps(plan.to_json()))
    else:
        from launcher.cli.show_plan import show_plan

        show_plan(plan)
    return 0
