"""`launcher plan [overrides]`."""

import json
from collections.abc import Sequence

from launcher.cli.arguments import config_parser, origin_of, plan_overrides
from launcher.clusters.offline_compile import compile_plan
from launcher.config.compose import Composer


def main(words: Sequence[str]) -> int:
    parser = config_parser("launcher plan", "Check and show what would run. Nothing is written.")
    parser.add_argument("--json", action="store_true", help="print one JSON object per run")
    parser.add_argument(
        "--compile", action="store_true", help="compile the train step, and check its memory"
    )
    arguments = parser.parse_intermixed_args(words)
    if arguments.help:
        parser.print_help()
        return 0

    origin = origin_of(arguments)
    plan = plan_overrides(Composer(origin.config_dirs, arguments.config_name), arguments.overrides)
    memory = compile_plan(plan, origin) if arguments.compile else None
    if arguments.json:
        print(json.dumps(plan.to_json() | (vars(memory) if memory else {})))
    else:
        from launcher.cli.show_plan import show_plan

        show_plan(plan, memory)
    return 0
