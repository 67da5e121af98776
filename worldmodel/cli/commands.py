"""Each command: parsed arguments in, its JSON result out."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import worldmodel
from tasks.errors import UserError
from worldmodel.experiment import tracking
from worldmodel.experiment.progress import say
from worldmodel.quantities import checked_count
from worldmodel.runs.folder import MANIFEST, RunFolder
from worldmodel.runs.summary import find_runs, summarise

Result = dict[str, Any]


def demo(arguments: Namespace) -> Result:
    from worldmodel.experiment.demo import run_demo

    episodes = checked_count("episodes", arguments.episodes, least=1)
    return run_demo(arguments.out, episodes, arguments.preset, arguments.config, arguments.settings)


def explore(arguments: Namespace) -> Result:
    from worldmodel.experiment.launch import choose_config

    folder = RunFolder(arguments.out) if arguments.out else None
    _, config = choose_config(folder, arguments.preset, arguments.config, arguments.settings)
    if arguments.print_config:
        return {"config": dataclasses.asdict(config)}
    if not (arguments.env and arguments.out):
        raise UserError("explore needs an environment and a folder: worldmodel explore dmc/walker --out runs/walker")
    options = {"out": arguments.out, "preset": arguments.preset, "config": arguments.config}
    return worldmodel.explore(arguments.env, **options | arguments.settings).info()


def adapt(arguments: Namespace) -> Result:
    episodes = checked_count("episodes", arguments.episodes)
    options = {name: getattr(arguments, name) for name in ("shots", "at", "preset", "config")}
    options |= {"planner": arguments.planner or "actor", "evaluable": episodes > 0}
    policies = worldmodel.load(arguments.run, arguments.env).adapt(
        list(arguments.reward), **options | arguments.settings
    )
    return {
        "rewards": {
            name: each.summary(each.evaluate(episodes) if episodes else None) for name, each in policies.items()
        }
    }


def evaluate(arguments: Namespace) -> Result:
    run = worldmodel.load(arguments.run, arguments.env)
    seed = arguments.settings.pop("seed", 0)
    options = {name: getattr(arguments, name) for name in ("planner", "shots", "at")}
    policies = [run.policy(reward, **options | arguments.settings) for reward in arguments.reward]
    return {"rewards": {each.name: each.summary(each.evaluate(arguments.episodes, seed)) for each in policies}}


def info(arguments: Namespace) -> Result:
    return summarise(RunFolder(arguments.run))


def list_runs(arguments: Namespace) -> Result:
    return {"runs": find_runs(_runs_folder(arguments))}


def ui(arguments: Namespace) -> Result:
    folder = _runs_folder(arguments)
    folder = folder.parent if (folder / MANIFEST).exists() else folder
    uri = tracking.tracking_uri(folder)
    if uri.startswith(("http:", "https:")):
        return {"url": tracking.without_credentials(uri)}
    if tracking.uses_own_store() and not (folder / tracking.STORE).exists():
        raise UserError(f"There is no {tracking.STORE} in {folder}. Give a run, or the folder that holds your runs.")
    say(f"MLflow is starting at http://127.0.0.1:{arguments.port}. Ctrl-C stops it.")
    return tracking.serve(uri, arguments.port)


def _runs_folder(arguments: Namespace) -> Path:
    return Path(arguments.folder or ("runs" if Path("runs").is_dir() else ".")).expanduser().resolve()


COMMANDS: dict[str, Callable[[Namespace], Result]] = {
    "demo": demo,
    "explore": explore,
    "adapt": adapt,
    "evaluate": evaluate,
    "info": info,
    "list": list_runs,
    "ui": ui,
}
