"""The commands. Each takes the parsed arguments, and returns what `--json` prints."""

import dataclasses
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import worldmodel
from tasks.errors import UserError
from tasks.user_code import load_object
from worldmodel.cli import display
from worldmodel.core.config_types import checked_count
from worldmodel.progress import say
from worldmodel.runs.adaptations import names_apart
from worldmodel.runs.folder import MANIFEST, RunFolder
from worldmodel.runs.overrides import gather
from worldmodel.runs.summary import find_runs, summarise
from worldmodel.tracking import backend

Result = dict[str, Any]


def demo(arguments: Namespace) -> Result:
    from worldmodel.cli.demo import run_demo

    return run_demo(arguments)


def explore(arguments: Namespace) -> Result:
    if arguments.print_config:
        from worldmodel.exploration.spec import resolve

        folder = RunFolder(arguments.out) if arguments.out else None
        given = gather(arguments.config, arguments.settings)
        resolved = resolve(
            arguments.env, folder, arguments.preset, given, arguments.env_kwargs, arguments.start_from, arguments.toward
        )
        resolved.refuse_unused()
        if not arguments.env:
            say("Give ENV to see the settings that follow from the environment too, such as action_repeat.")
        return {"config": dataclasses.asdict(resolved.config)}
    if not (arguments.env and arguments.out):
        raise UserError("explore needs an environment and a folder: worldmodel explore dmc/walker --out runs/walker")
    return worldmodel.explore(
        arguments.env, **_options(arguments, "out", "preset", "config", "env_kwargs", "start_from", "toward")
    ).info()


def compare(arguments: Namespace) -> Result:
    names = ("explorers", "seeds", "out", "reward", "coverage", "jobs", "ray", "preset", "config", "env_kwargs")
    return worldmodel.compare(arguments.env, **_options(arguments, *names)).results


def import_dataset(arguments: Namespace) -> Result:
    return worldmodel.import_minari(arguments.dataset, **_options(arguments, "out", "preset", "config")).info()


def adapt(arguments: Namespace) -> Result:
    episodes = checked_count("episodes", arguments.episodes)
    options = _options(arguments, "shots", "at", "ending", "start_from", "preset", "config", "goals", "avoid", "smooth")
    judging = _judging(arguments)
    options |= {"planner": arguments.planner or "actor", "evaluable": episodes > 0}
    run = worldmodel.load(arguments.run, arguments.env)
    if judging["goal"]:
        _check_goal(judging["goal"], arguments.goals, bool(run.context.folder.spaces.goal))
    policies = run.adapt(list(arguments.reward), **options)
    results = {
        name: each.summary(each.evaluate(episodes, **judging) if episodes else None) for name, each in policies.items()
    }
    return {"rewards": results}


def evaluate(arguments: Namespace) -> Result:
    run = worldmodel.load(arguments.run, arguments.env)
    seed, judging = arguments.settings.pop("seed", 0), _judging(arguments)
    where = {"goal": judging["goal"], "env_kwargs": arguments.env_kwargs}
    policies = [run.policy(reward, **_options(arguments, "planner", "shots", "at")) for reward in arguments.reward]
    # Videos first, so that a missing renderer is named before the long work.
    videos = [each.video(checked_count("seed", seed), **where).path if arguments.video else None for each in policies]
    if arguments.video and not all(videos):
        say(f"{run.path} cannot be written, so its videos are not saved.")
    results, steps = {}, run.info()["steps"]
    for name, policy, video in zip(names_apart(each.name for each in policies), policies, videos, strict=True):
        results[name] = policy.summary(
            policy.evaluate(arguments.episodes, seed, avoid=arguments.avoid, **judging | where)
        ) | {"run_steps": steps}
        results[name] |= {"video": str(video)} if video else {}
    return {"rewards": results}


def _judging(arguments: Namespace) -> dict[str, Any]:
    """The options of `evaluate`. Their functions are looked at now, before any long work."""
    from tasks.rewards.base import own_function  # slow to import
    from worldmodel.adaptation.task import split_name

    pairs = [split_name(each) for each in arguments.measures]
    functions = [own_function(each, "measure") for _, each in pairs]
    names = names_apart(name or each.name for (name, _), each in zip(pairs, functions, strict=True))
    if arguments.success:
        own_function(arguments.success, "success")
    goal = arguments.goal and re.findall(r"[^\s,\[\]]+", " ".join(arguments.goal))
    return {
        "goal": goal,
        "success": arguments.success,
        "measures": dict(zip(names, (f for _, f in pairs), strict=True)),
    }


def _check_goal(goal: list[str], family: str | None, has_own: bool) -> None:
    from tasks.rewards import goals

    if not (family or has_own):
        raise UserError("--goal chooses the goal to evaluate, from a family. Give that with --goals.")
    if isinstance(found := family and goals.resolve(family), goals.Goals):
        found.checked(goal, 1)


def remove(arguments: Namespace) -> Result:
    return {"removed": str(worldmodel.load(arguments.run).remove(arguments.policy))}


def report(arguments: Namespace) -> Result:
    cell = load_object(arguments.coverage) if arguments.coverage else None
    return {"path": str(worldmodel.load(arguments.run, arguments.env).report(cell))}


def export(arguments: Namespace) -> Result:
    run = worldmodel.load(arguments.run, arguments.env)
    if arguments.format == "minari":
        return {"path": str(run.export_minari(arguments.out, arguments.reward or "env"))}
    policy = run.policy(arguments.reward, **_options(arguments, "planner", "shots", "at"))
    if arguments.format in ("torch", "onnx"):
        write = policy.export_onnx if arguments.format == "onnx" else policy.export
        return {"path": str(write(arguments.out)), "reward": policy.name}
    path, uri = policy.export_mlflow(arguments.out)
    return {"path": str(path), "reward": policy.name, "model_uri": uri}


def doctor(arguments: Namespace) -> Result:
    from worldmodel.cli.doctor import examine

    return examine(_runs_folder(arguments))


def info(arguments: Namespace) -> Result:
    return summarise(RunFolder(arguments.run))


def list_runs(arguments: Namespace) -> Result:
    return {"runs": find_runs(_runs_folder(arguments))}


def ui(arguments: Namespace) -> Result:
    folder = _runs_folder(arguments)
    folder = folder.parent if (folder / MANIFEST).exists() else folder
    uri = backend.tracking_uri(folder)
    if uri.startswith(("http:", "https:")):
        return {"url": backend.without_credentials(uri)}
    if backend.uses_own_store() and not (folder / backend.STORE).exists():
        raise UserError(f"There is no {backend.STORE} in {folder}. Give a run, or the folder that holds your runs.")
    say(f"MLflow is starting at http://127.0.0.1:{arguments.port}/#/experiments?workflowType=machine_learning")
    say("Runs are under 'Model training', at the top left. Ctrl-C stops it.")
    return backend.serve(uri, arguments.port)


def _options(arguments: Namespace, *names: str) -> dict[str, Any]:
    """The named flags and all settings, as keyword arguments."""
    return {name: getattr(arguments, name) for name in names} | dict(arguments.settings)


def _runs_folder(arguments: Namespace) -> Path:
    return Path(arguments.folder or ("runs" if Path("runs").is_dir() else ".")).expanduser().resolve()


COMMANDS = {
    "demo": (demo, display.show_demo),
    "explore": (explore, display.show_exploration),
    "adapt": (adapt, display.show_rewards),
    "evaluate": (evaluate, display.show_rewards),
    "compare": (compare, display.show_comparison),
    "report": (report, display.show_location),
    "export": (export, display.show_location),
    "remove": (remove, display.show_removal),
    "import": (import_dataset, display.show_run),
    "doctor": (doctor, display.show_machine),
    "info": (info, display.show_run),
    "list": (list_runs, display.show_runs),
    "ui": (ui, display.show_location),
}
"""For each command, what runs it and what shows its result to a person."""
