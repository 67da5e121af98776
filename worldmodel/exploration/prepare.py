"""From resolved settings to a run that can start, or go on in its folder. Nothing is written."""

import copy
from typing import Any

from tasks.errors import UserError
from tasks.rewards.base import Reward
from worldmodel.exploration import preflight
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.probe import EnvInfo
from worldmodel.exploration.spec import ResolvedConfig
from worldmodel.runs.checkpoints import read_tensors
from worldmodel.runs.config import ADAPTATION_SECTIONS
from worldmodel.runs.context import env_differences
from worldmodel.runs.episode_store import BULK
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import stored_config

_FREE_ON_RESUME = ("steps", "episodes", "stop_at_success", "save.", *ADAPTATION_SECTIONS)
_NETWORK_SECTIONS = ("model.", "train.", "actor.", "objectives.", "dqn.")
_FREE_BEFORE_WEIGHTS = (*_NETWORK_SECTIONS, "collect.capacity", "collect.actions_per_update")
"""What the episodes of a run do not depend on, as long as it has stored no weights."""


def prepare(folder: RunFolder, resolved: ResolvedConfig) -> tuple[ExplorationSpec, dict[str, Any], str]:
    """Check that the run can start. Returns it, the entries of a new run's manifest, and a description for the user."""
    resolved.refuse_unused()
    config, found = resolved.config, resolved.found
    assert found
    environment, spaces = found.environment, found.spaces
    if folder.has_begun():
        _check_resume(folder, resolved, found)
        spaces = folder.spaces
    elif resolved.parent:
        spaces, spaces.names = copy.copy(resolved.parent.context.folder.spaces), found.spaces.names
        if spaces.servos and found.spaces.servos:  # a changed arm has its own, but the kind of model must stay
            spaces.servos = found.spaces.servos
    inherited = resolved.start_from["steps"] if resolved.start_from else 0
    done = folder.progress().steps
    needs = preflight.check_room(found, config, folder, done, len(resolved.explorer.actors), inherited)
    spec = ExplorationSpec(folder, config, environment, resolved.explorer, spaces, found.can_snapshot, needs.spill)
    spec = spec._replace(toward=resolved.toward, inherited_steps=inherited, inherits_model=bool(resolved.start_from))
    entries = {
        "env": environment.name,
        "env_kwargs": resolved.env_kwargs,
        "env_identity": found.identity,
        "spaces": spaces.describe(),
        "episode_steps": found.episode_steps,
        "preset": resolved.preset,
        "start_from": resolved.start_from,
        "toward": _about(resolved.toward),
    }
    return spec, entries, preflight.summary(environment.name, found, config, needs, done)


def _about(reward: Reward | None) -> dict[str, str] | None:
    return {"name": reward.name, "source": reward.source} if reward else None


def _check_resume(folder: RunFolder, resolved: ResolvedConfig, found: EnvInfo) -> None:
    manifest, has_weights = folder.manifest, folder.progress().steps or folder.kept_steps()
    free = _FREE_ON_RESUME if has_weights else _FREE_ON_RESUME + _FREE_BEFORE_WEIGHTS
    pairs = {"env": (manifest["env"], found.environment.name)} | stored_config(manifest).differences(resolved.config)
    differences = [
        f"{name} is {there} there and {here} here"
        for name, (there, here) in pairs.items()
        if there != here and not name.startswith(free)
    ]
    stored, given = manifest["env_kwargs"], resolved.env_kwargs
    if keys := sorted(key for key in stored | given if stored.get(key, ...) != given.get(key, ...)):
        differences.append(f"env_kwargs differs in {', '.join(keys)}")  # a value may be a secret
    if (steered := manifest.get("toward")) != _about(resolved.toward):
        differences.append(f"toward is {steered['name'] + ', as it was then,' if steered else 'not given'} there")
    if resolved.parent and (resolved.start_from or {}).get("id") != resolved.parent.context.folder.manifest["id"]:
        differences.append("it did not start from that run")
    if found.spaces != folder.spaces:
        differences.append("the observation or action space differs")
    if not differences:
        _check_files(folder)
        differences = env_differences(folder, found.environment, replay=True)
    if differences:
        raise UserError(f"{folder.path} holds another run: {'; '.join(differences)}. Give --out a new folder.")


def _check_files(folder: RunFolder) -> None:
    """Read what resuming needs, so that a damaged file is named before any other is changed."""
    read_tensors(folder.checkpoint)
    folder.read_metrics()
    for _ in folder.episodes().read(without=BULK):
        pass
