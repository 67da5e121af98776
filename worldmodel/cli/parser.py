"""The command's flags. Any other `--name value` is a setting, checked against the config."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

_SETTINGS = (
    "Any setting is a flag too, such as --model.units 256 or --adapt.updates 2k; explore --print-config lists them."
)
_ENV = "dmc/domain[-task], a Gymnasium id, module:Id-v0, file.py:factory, model.xml, robot.urdf, or chain-40"
_EXPLORER = (
    "disagreement-novelty (the default), disagreement, plan2explore, another built-in one, or file.py:Class; "
    "a+b gives one actor both objectives, and a,b gives each its own actor"
)
_REWARD = (
    "a built-in name, file.py:function, package.module:function, or env for the environment's own; NAME=R names it"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse(argv: list[str] | None) -> argparse.Namespace:
    # First to find the settings' flags, then with them declared, so that they may stand anywhere.
    flags = {word.partition("=")[0] for word in build().parse_known_args(argv)[1] if word.startswith("--")}
    arguments = build(sorted(flags)).parse_args(argv)
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    arguments.settings = {name[1:]: value for name, value in given.items() if name.startswith("=")}
    return arguments


def build(setting_flags: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(prog="worldmodel", description="Explore once with no reward, then solve rewards written later.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, aliases: Sequence[str] = ()) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, aliases=aliases, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        sub.set_defaults(command=name)
        return sub

    def setting(sub: argparse.ArgumentParser, flag: str, metavar: str, summary: str, **options: Any) -> None:
        # A leading "=" keeps settings apart from the command's own arguments.
        sub.add_argument(flag, dest=f"={flag[2:]}", metavar=metavar, help=summary, **options)

    demo = command("demo", "Explore cartpole, then solve three rewards, in minutes.")
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="the run folder (runs/demo)")

    explore = command("explore", "Explore an environment with no reward. The same command resumes.")
    explore.add_argument("env", metavar="ENV", nargs="?", help=_ENV)
    explore.add_argument("--out", metavar="RUN", help="the run folder")
    explore.add_argument(
        "--print-config", action="store_true", help="show every setting as the run would use it, and stop"
    )
    explore.add_argument(
        "--start-from", metavar="RUN", help="go on from that run's model, and its episodes if they fit"
    )
    explore.add_argument(
        "--toward", metavar="R", help="a reward that steers the curiosity; what follows is not zero-shot"
    )
    setting(explore, "--explorer", "NAME", _EXPLORER)
    setting(explore, "--devices", "N", "train one model in N processes or on N GPUs, each with its own environments")
    setting(explore, "--nodes", "N", "train one model on N machines")

    compare = command("compare", "Run explorers × seeds, and compare them. The same command resumes.", ["sweep"])
    compare.add_argument("env", metavar="ENV", nargs="+", help=f"{_ENV}; or runs that are already explored")
    compare.add_argument("--explorers", metavar="A,B", help="names, or file.py:Class")
    compare.add_argument("--seeds", metavar="N", help="how many, counting from --seed (3)")
    compare.add_argument("--out", required=True, metavar="DIR", help="the folder for the runs and the results")
    compare.add_argument(
        "--reward", default=[], nargs="+", action="extend", metavar="R", help="adapt each run to these"
    )
    compare.add_argument("--jobs", metavar="N", help="runs at a time (one for each core)")
    compare.add_argument("--ray", metavar="ADDRESS", help="run them on this Ray cluster")
    for sub in (explore, compare):
        sub.add_argument("--env-kwargs", metavar="JSON", help="the environment's keyword arguments")
        setting(sub, "--obs", "KIND", "what the agent observes: state (the default), pixels or both")
        setting(sub, "--size", "HxW", "the size of rendered images (64)")
        setting(sub, "--camera", "NAME", "a MuJoCo camera's name or number")
        setting(sub, "--action-repeat", "N", "simulator steps that an action is held")
        setting(sub, "--task-weight", "W", "above 0 the explorer also follows the environment's reward")
        setting(sub, "--episodes", "N", "the budget in episodes")
        setting(sub, "--grey", "BOOL", "render images in grey", nargs="?", const=True)
        setting(sub, "--stop-at-success", "BOOL", "end a run at its first success", nargs="?", const=True)
    for sub in (demo, explore, compare):
        setting(sub, "--steps", "N", "the budget in simulator steps, such as 500k")
        setting(sub, "--seed", "N", "the random seed (0)")

    adapt = command("adapt", "Get policies for rewards with no new environment steps, then evaluate.")
    adapt.add_argument(
        "--ending", metavar="E", help="what terminating is to the reward: failure (the default for your own) or goal"
    )
    adapt.add_argument(
        "--start-from", metavar="POLICY", help="go on from a stored policy: its reward's name, or its folder"
    )
    adapt.add_argument(
        "--goals",
        metavar="G",
        help='one policy for a family: {"low": [...], "high": [...]}, a JSON list of goals, or file.py:name',
    )
    adapt.add_argument("--smooth", metavar="W", help="the cost of changing the action, which is adapt.actor.smooth")
    evaluate = command("evaluate", "Evaluate stored policies.")
    evaluate.add_argument("--video", action="store_true", help="also save an episode of each as a GIF")
    evaluate.add_argument("--env-kwargs", metavar="JSON", help="evaluate in the environment with these arguments")
    for sub in (adapt, evaluate):
        sub.add_argument("--avoid", metavar="F", help="file.py:function, true where the policy must not be")
        sub.add_argument("--goal", nargs="+", metavar="X", help="the values of the goal to evaluate (drawn at random)")
        sub.add_argument("--success", metavar="F", help="file.py:function, read at each episode's last step")
        sub.add_argument(
            "--measures",
            "--measure",
            default=[],
            nargs="+",
            action="extend",
            metavar="F",
            help="[NAME=]file.py:function, read there too",
        )
    remove = command("remove", "Delete a stored policy.")
    remove.add_argument("run", metavar="RUN")
    remove.add_argument("policy", metavar="POLICY", help="its reward's name, or its folder as `info` shows it")
    report = command("report", "Write a run's report, as one HTML page.")
    export = command("export", "Write a policy, or the experience, in another tool's format.")
    export.add_argument(
        "--format", choices=("torch", "onnx", "mlflow", "minari"), default="torch", help="what to write (torch)"
    )
    export.add_argument("--reward", metavar="R", help="the policy's (the newest), or the dataset's (env)")
    export.add_argument("--out", metavar="PATH", help="where to write it (inside the run folder)")
    imported = command("import", "Fit a world model to a Minari dataset, as a run to adapt.")
    imported.add_argument("dataset", metavar="DATASET", help="its folder, or its local id")
    imported.add_argument("--out", required=True, metavar="RUN", help="the run folder")
    for sub in (compare, report):
        sub.add_argument("--coverage", metavar="F", help="file.py:function, from an observation to its cell")
    for sub in (adapt, evaluate, report, export):
        sub.add_argument("run", metavar="RUN")
        sub.add_argument("--env", metavar="ENV", help="the explored environment, where it is your own code")
    for sub in (adapt, evaluate):
        sub.add_argument("--reward", required=True, nargs="+", action="extend", metavar="R", help=_REWARD)
    for sub in (adapt, evaluate, export):
        sub.add_argument("--planner", metavar="P", help="actor or mpc")
        sub.add_argument("--shots", default=0, metavar="N", help="few-shot: fine-tuned on N episodes of the task (0)")
        sub.add_argument("--at", metavar="STEPS", help="from the model and data kept at this many steps")
    for sub in (demo, adapt, evaluate):
        sub.add_argument("--episodes", default=10, metavar="N", help="episodes to evaluate (10)")
    for sub in (demo, explore, compare, adapt, imported):
        quick = "preview, for a rough policy in seconds; or " if sub is adapt else ""
        sub.add_argument("--preset", metavar="NAME", help=f"{quick}tiny, cpu or gpu")
        sub.add_argument("--config", metavar="FILE", help="a YAML file of settings")

    command("info", "Describe a run.").add_argument("run", metavar="RUN")
    listing, ui = command("list", "List the runs in a folder."), command("ui", "Open MLflow on localhost.")
    for sub in (listing, ui, command("doctor", "Check the device, the renderer and the tracking store.")):
        sub.add_argument("folder", nargs="?", metavar="FOLDER", help="where the runs are (runs, or else here)")
    ui.add_argument("--port", type=int, default=5000, help="the port to listen on (5000)")

    for sub in (demo, explore, compare, adapt, evaluate, imported):
        sub.epilog = _SETTINGS
        for flag in setting_flags:
            if flag not in sub._option_string_actions:
                setting(sub, flag, "VALUE", argparse.SUPPRESS)
    return parser
