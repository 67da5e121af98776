"""The command's flags. Any other `--name value` is a setting, checked against the config."""

import argparse
from typing import NoReturn

_SETTINGS = (
    "Any setting is a flag too, such as --model.units 256 or --adapt.updates 2k; explore --print-config lists them."
)
_REWARD = "a built-in name, file.py:function, package.module:function, or env for the environment's own"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = build()
    # First to find the settings' flags, then with them declared, so that they may stand anywhere.
    known, rest = parser.parse_known_args(argv)
    flags = {word.partition("=")[0] for word in rest if word.startswith("--")}
    arguments = build(sorted(flags) if known.takes_settings else []).parse_args(argv)
    given = vars(arguments).items()
    arguments.settings = {
        name.removeprefix("="): value for name, value in given if name[0] == "=" and value is not None
    }
    return arguments


def build(setting_flags: list[str] | None = None) -> argparse.ArgumentParser:
    parser = _Parser(prog="worldmodel", description="Explore once with no reward, then solve rewards written later.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_settings: bool = False) -> argparse.ArgumentParser:
        epilog = _SETTINGS if takes_settings else None
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(takes_settings=takes_settings)
        return sub

    def setting(sub: argparse.ArgumentParser, flag: str, metavar: str, summary: str) -> None:
        # A leading "=" keeps settings apart from the command's own arguments.
        sub.add_argument(flag, dest=f"={flag[2:]}", metavar=metavar, help=summary)

    demo = command("demo", "Explore cartpole, then solve three rewards, in minutes.", takes_settings=True)
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="the run folder (runs/demo)")

    explore = command(
        "explore", "Explore an environment with no reward. The same command resumes.", takes_settings=True
    )
    explore.add_argument("env", metavar="ENV", nargs="?", help="dmc/domain[-task], a Gymnasium id, or file.py:factory")
    explore.add_argument("--out", metavar="RUN", help="the run folder")
    explore.add_argument("--print-config", action="store_true", help="show every setting, and stop")
    setting(explore, "--explorer", "NAME", "disagreement (the default) or random")
    setting(explore, "--obs", "KIND", "what the agent observes: state")
    setting(explore, "--action-repeat", "N", "simulator steps that an action is held")
    setting(explore, "--task-weight", "W", "above 0 the explorer also follows the environment's reward (0)")
    for sub in (demo, explore):
        setting(sub, "--steps", "N", "the budget in simulator steps, such as 500k")
        setting(sub, "--seed", "N", "(0)")

    adapt = command(
        "adapt", "Get policies for rewards with no new environment steps, then evaluate.", takes_settings=True
    )
    evaluate = command("evaluate", "Evaluate stored policies.", takes_settings=True)
    for sub in (adapt, evaluate):
        sub.add_argument("run", metavar="RUN")
        sub.add_argument("--reward", required=True, nargs="+", action="extend", metavar="R", help=_REWARD)
        sub.add_argument("--planner", metavar="P", help="actor or mpc")
        sub.add_argument("--shots", default=0, metavar="N", help="few-shot: fine-tuned on N episodes of the task (0)")
        sub.add_argument("--at", metavar="STEPS", help="from the model and data kept at this many steps")
        sub.add_argument("--env", metavar="ENV", help="the explored environment, where it is your own code")
    for sub in (demo, adapt, evaluate):
        sub.add_argument("--episodes", default=10, metavar="N", help="episodes to evaluate (10)")
    for sub in (demo, explore, adapt):
        sub.add_argument("--preset", metavar="NAME", help="tiny, cpu or gpu")
        sub.add_argument("--config", metavar="FILE", help="a YAML file of settings")

    command("info", "Describe a run.").add_argument("run", metavar="RUN")
    listing, ui = command("list", "List the runs in a folder."), command("ui", "Open MLflow on localhost.")
    for sub in (listing, ui):
        sub.add_argument("folder", nargs="?", metavar="FOLDER", help="where the runs are (runs, or else here)")
    ui.add_argument("--port", type=int, default=5000, help="(5000)")

    for sub in (demo, explore, adapt, evaluate):
        for flag in setting_flags or []:
            if flag not in sub._option_string_actions:
                setting(sub, flag, "VALUE", argparse.SUPPRESS)
    return parser
