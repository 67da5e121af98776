"""From what the user asked for to an exploration's settings and plan. Mistakes end here, before anything is written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from planners import suitability
from planners.explorers import EXPLORERS, Explorer
from tasks import environments
from tasks.environments import Factory
from tasks.errors import UserError
from worldmodel.experiment import preflight
from worldmodel.experiment.explorer_module import Plan
from worldmodel.experiment.probe import Found, probe
from worldmodel.runs.config import ADAPTATION_SECTIONS, Config
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import default_preset, from_preset, stored_config
from worldmodel.runs.settings import gather

_FREE_ON_RESUME = ("steps", "episodes", "stop_at_success", "save.", *ADAPTATION_SECTIONS)
_UPDATES_FOR_PICTURES, _TABULAR_PACE = 4, 10


class Choice(NamedTuple):
    preset: str
    config: Config
    explorer: Explorer
    given: dict[str, Any]
    """The settings that the user chose, now or when the run began."""


def choose(
    folder: RunFolder | None, preset: str | None, file: str | Path | None, settings: Mapping[str, Any]
) -> Choice:
    """What is not given again stays as a run in `folder` has it."""
    given = gather(file, settings)
    resumes = folder and folder.holds_run() and preset in (None, folder.manifest["preset"])
    preset = folder.manifest["preset"] if folder and resumes else preset or default_preset()
    base = stored_config(folder.manifest) if folder and resumes else from_preset(preset)
    if "explorer" not in given and ":" in base.explorer:
        raise UserError(f"This run's explorer is your own, {base.explorer}. Name it again with --explorer.")
    given["explorer"], explorer = suitability.find(given.get("explorer", base.explorer))
    config = (base if resumes else base.override(explorer.defaults)).override(given)
    kept = {name: value for name, value in base.flat().items() if name != "steps"} if resumes else {}
    return Choice(preset, config, explorer, kept | given)


def prepare(env: str | Factory, kwargs: Any, folder: RunFolder, choice: Choice) -> tuple[Plan, dict[str, Any], str]:
    """The plan, the entries of a new run's manifest, and a description for the user."""
    resumes, config = folder.holds_run(), choice.config
    kwargs = folder.manifest["env_kwargs"] if resumes and kwargs is None else environments.checked_kwargs(kwargs)
    environment = environments.resolve(env, kwargs, config.view())
    found = probe(environment)
    learner = suitability.choose_learner(
        config.explorer, choice.explorer, config.learner, found.spaces, found.can_snapshot
    )
    config = config.override({"learner": learner, "action_repeat": config.action_repeat or found.action_repeat})
    config = config.override(
        {name: value for name, value in _fitted(config, found).items() if name not in choice.given}
    )
    _check_sense(config, choice.explorer)
    entries = {"env": environment.name, "env_kwargs": kwargs, "spaces": found.spaces.describe()}
    if resumes:
        _check_resume(folder, entries, config)
    done = folder.progress().steps
    needs = preflight.check_room(found, config, folder, done)
    plan = Plan(folder, config, environment, choice.explorer, found.spaces, found.can_snapshot, needs.spill)
    entries |= {"episode_steps": found.episode_steps, "preset": choice.preset}
    return plan, entries, preflight.summary(environment.name, found, config, needs, done)


def _fitted(config: Config, found: Found) -> dict[str, Any]:
    """The defaults that follow from the environment and the learner."""
    settings: dict[str, Any] = {}
    if config.episodes:
        longest = min(found.episode_steps or config.collect.episode_limit, config.collect.episode_limit)
        settings["steps"] = (config.episodes + config.collect.envs * (config.learner == "imagination")) * longest
    if found.spaces.pictures:
        settings["collect.actions_per_update"] = config.collect.actions_per_update / _UPDATES_FOR_PICTURES
    if config.learner == "tabular":
        settings |= {f"save.{name}": _TABULAR_PACE * getattr(config.save, name) for name in ("every", "log_every")}
    return settings


def _check_sense(config: Config, explorer: Explorer) -> None:
    if config.task_weight and not explorer.follows_rewards:
        raise UserError(f"The {config.explorer} explorer cannot follow a reward. Use --task-weight with another.")
    if not (config.task_weight or config.bonus_weight):
        raise UserError("bonus_weight and task_weight are both 0, so the explorer has nothing to seek.")
    if config.noise and config.obs == "pixels":
        raise UserError("--noise is appended to the state, which --obs pixels hides. Use --obs both.")
    if config.devices * config.nodes > 1 and not (explorer.shareable and config.learner == "imagination"):
        names = " or ".join(name for name, each in EXPLORERS.items() if each.shareable)
        raise UserError(f"--devices and --nodes share a world model, so they need --explorer {names}, in imagination.")


def _check_resume(folder: RunFolder, entries: dict[str, Any], config: Config) -> None:
    manifest = folder.manifest
    pairs = {name: (manifest[name], entries[name]) for name in ("env", "env_kwargs")}
    differences = [
        f"{name} is {there} there and {here} here"
        for name, (there, here) in (pairs | stored_config(manifest).differences(config)).items()
        if there != here and not name.startswith(_FREE_ON_RESUME)
    ]
    if entries["spaces"] != manifest["spaces"]:
        differences.append("the observation or action space differs")
    if differences:
        raise UserError(f"{folder.path} holds another run: {'; '.join(differences)}. Give --out a new folder.")
