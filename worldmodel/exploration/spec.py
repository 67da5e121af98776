"""From what the user asked for to an exploration's settings and plan. Mistakes end here, before anything is written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from planners.registry import EXPLORERS, ExplorerSpec, choose_learner, find
from tasks.envs import registry
from tasks.envs.registry import Factory
from tasks.errors import UserError
from worldmodel.exploration import preflight
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.probe import EnvInfo, probe
from worldmodel.runs.config import ADAPTATION_SECTIONS, Config
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.overrides import gather
from worldmodel.runs.presets import default_preset, from_preset, stored_config

_FREE_ON_RESUME = ("steps", "episodes", "stop_at_success", "save.", *ADAPTATION_SECTIONS)
_UPDATES_FOR_IMAGES, _TABULAR_PACE = 4, 10


class ResolvedConfig(NamedTuple):
    preset: str
    config: Config
    explorer: ExplorerSpec
    given: dict[str, Any]
    """The settings that the user chose, now or when the run began."""


def choose(
    folder: RunFolder | None, preset: str | None, file: str | Path | None, settings: Mapping[str, Any]
) -> ResolvedConfig:
    """What is not given again stays as a run in `folder` has it."""
    given = gather(file, settings)
    resumes = folder and folder.holds_run() and preset in (None, folder.manifest["preset"])
    preset = folder.manifest["preset"] if folder and resumes else preset or default_preset()
    base = stored_config(folder.manifest) if folder and resumes else from_preset(preset)
    if "explorer" not in given and ":" in base.explorer:
        raise UserError(f"This run's explorer is your own, {base.explorer}. Name it again with --explorer.")
    given["explorer"], explorer = find(given.get("explorer", base.explorer))
    config = (base if resumes else base.override(explorer.defaults)).override(given)
    kept = {name: value for name, value in base.flat().items() if name != "steps"} if resumes else {}
    return ResolvedConfig(preset, config, explorer, kept | given)


def prepare(
    env: str | Factory, kwargs: Any, folder: RunFolder, choice: ResolvedConfig
) -> tuple[ExplorationSpec, dict[str, Any], str]:
    """The plan, the entries of a new run's manifest, and a description for the user."""
    resumes, config = folder.holds_run(), choice.config
    kwargs = folder.manifest["env_kwargs"] if resumes and kwargs is None else registry.checked_kwargs(kwargs)
    environment = registry.resolve(env, kwargs, config.view())
    found = probe(environment)
    learner = choose_learner(config.explorer, choice.explorer, config.learner, found.spaces, found.can_snapshot)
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
    spec = ExplorationSpec(folder, config, environment, choice.explorer, found.spaces, found.can_snapshot, needs.spill)
    entries |= {"episode_steps": found.episode_steps, "preset": choice.preset}
    return spec, entries, preflight.summary(environment.name, found, config, needs, done)


def _fitted(config: Config, found: EnvInfo) -> dict[str, Any]:
    """The defaults that follow from the environment and the learner."""
    settings: dict[str, Any] = {}
    if config.episodes:
        longest = min(found.episode_steps or config.collect.episode_limit, config.collect.episode_limit)
        settings["steps"] = (config.episodes + config.collect.envs * (config.learner == "imagination")) * longest
    if found.spaces.images:
        settings["collect.actions_per_update"] = config.collect.actions_per_update / _UPDATES_FOR_IMAGES
    if config.learner == "tabular":
        settings |= {f"save.{name}": _TABULAR_PACE * getattr(config.save, name) for name in ("every", "log_every")}
    return settings


def _check_sense(config: Config, explorer: ExplorerSpec) -> None:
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
