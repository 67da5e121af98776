"""The `worldmodel` command. Heavy imports wait until a command runs."""

import json
import signal
import sys
from contextlib import redirect_stdout

from worldmodel.cli.parser import parse
from worldmodel.process import LOW_SPIN, environment_defaults
from worldmodel.shadowing import check_not_shadowed


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        check_not_shadowed()
    except ImportError as error:
        return _fail(error, 2)

    from tasks.errors import RunError, UserError
    from worldmodel.cli import commands, display

    run, show = commands.COMMANDS[arguments.command]
    try:
        # What a user's reward prints must not spoil the result.
        with environment_defaults(LOW_SPIN | {"PYGAME_HIDE_SUPPORT_PROMPT": "1"}), redirect_stdout(sys.stderr):
            result = run(arguments)
    except UserError as error:
        return _fail(error, 2)
    except (OSError, RunError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt as interrupt:
        return 128 + int(getattr(interrupt, "number", signal.SIGINT))
    if arguments.json:
        print(json.dumps(result))
    else:
        show(display.plain_console(), result)
    return 0


def _fail(error: Exception, status: int) -> int:
    print(f"worldmodel: {error}", file=sys.stderr)
    return status
