"""From what the user asked for to the settings that a run uses. Mistakes are refused before anything is written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from planners.registry import EXPLORERS, ExplorerSpec, choose_learner, find
from tasks.envs import registry
from tasks.envs.registry import EnvFactory, Factory
from tasks.errors import UserError
from tasks.rewards import base as rewards
from tasks.rewards.base import Reward, RewardLike
from worldmodel.exploration.inheritance import Parent
from worldmodel.exploration.probe import EnvInfo, probe
from worldmodel.exploration.unused_settings import why_unused, why_unused_in
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import default_preset, from_preset, stored_config

_TABULAR_PACE = 10


class ResolvedConfig(NamedTuple):
    preset: str
    config: Config
    explorer: ExplorerSpec
    env_kwargs: dict[str, Any]
    found: EnvInfo | None
    unused: dict[str, str]
    """The settings that the user changed to no effect, each with the reason."""
    start_from: dict[str, Any] | None = None
    """The manifest's entry for the run that this one goes on from."""
    parent: Parent | None = None
    toward: Reward | None = None

    def refuse_unused(self) -> None:
        for name, reason in self.unused.items():
            raise UserError(f"The setting {name} would have no effect, because {reason}. Leave it out.")


def preset_for(settings: Mapping[str, Any]) -> str:
    """The default preset follows the device that the run will use."""
    return "cpu" if settings.get("compute.device") == "cpu" else default_preset()


def resolve(
    env: str | Factory | None,
    folder: RunFolder | None,
    preset: str | None,
    settings: Mapping[str, Any],
    env_kwargs: Any,
    start_from: str | Path | None = None,
    toward: RewardLike | None = None,
) -> ResolvedConfig:
    """The settings that the run uses. What is not given again stays as a run in the folder has it.

    `settings` are given by their dotted names. With no environment, the settings that follow from one stay open.
    """
    given = dict(settings)
    manifest = folder.manifest if folder and folder.has_begun() else None
    inherits = manifest is not None and preset in (None, manifest["preset"])
    parent = None if start_from is None else Parent.at(start_from, folder)
    model = manifest or (parent.context.folder.manifest if parent else None)
    preset = preset or (model["preset"] if model else preset_for(given))
    base = stored_config(manifest) if manifest and inherits else from_preset(preset)
    if "explorer" not in given and ":" in base.explorer:
        raise UserError(f"This run's explorer is your own, {base.explorer}. Name it again with --explorer.")
    if "explorer" not in given:
        asked = base.override(given)  # `novelty` has no DQN, and with a reward to follow it would only imagine too
        given["explorer"] = (
            "disagreement" if not inherits and (asked.learner == "dqn" or asked.task_weight) else base.explorer
        )
    given["explorer"], explorer = find(given["explorer"])
    base = base if inherits else base.override(explorer.defaults).override(parent.settings if parent else {})
    config = base.override(given)
    changed = list(base.differences(config))

    kwargs, record, steering = registry.checked_kwargs(env_kwargs), manifest and manifest.get("start_from"), None
    if model and env_kwargs is None and (manifest or not env or _is_same_kind(env, model["env"])):
        kwargs = model["env_kwargs"]
    found = None
    if env is not None:
        found = probe(registry.resolve(env, kwargs, config.view()))
        learner = choose_learner(config.explorer, explorer, config.learner, found.spaces, found.can_snapshot)
        config = config.override({"learner": learner, "action_repeat": config.action_repeat or found.action_repeat})
        _check_sense(config, explorer, found.environment)
        steering = None if toward is None else _steering(toward, config, explorer, found.environment)
        if parent and not manifest:
            record = parent.record(config, found.environment, found.spaces, kwargs)
    learners = _possible_learners(config, explorer)
    images = bool(found.spaces.images) if found else config.obs != "state"
    fitted = _fitted(config, learners, images, found.episode_steps if found else None)
    fitted |= {"collect.prefill": 0} if parent or record else {}  # its model already knows what random actions do
    still_open = fitted.keys() & {"steps"} if inherits else fitted.keys()
    config = config.override({name: fitted[name] for name in still_open - given.keys()})
    reasons = {name: why_unused(name, config, explorer, learners, images or not found) for name in changed}
    unused = {name: reason for name, reason in reasons.items() if reason}
    if "toward_weight" in changed and toward is None:
        unused["toward_weight"] = "no reward is given as toward"
    if found:
        unused |= {name: why for name in changed if (why := why_unused_in(found.spaces, name, config))}
    return ResolvedConfig(preset, config, explorer, kwargs, found, unused, record, parent, steering)


def _is_same_kind(env: str | Factory, name: str) -> bool:
    """Whether it takes the same keyword arguments. All model files do."""
    own = registry.resolve(env)
    return own.name == name or (own.origin == "model file" and name.startswith("mujoco:"))


def _steering(toward: RewardLike, config: Config, explorer: ExplorerSpec, environment: EnvFactory) -> Reward:
    if config.task_weight:
        raise UserError("toward and task_weight both give the explorer a reward. Choose one.")
    if not config.has_world_model or all(list(actor) == ["novelty"] for actor in explorer.actors):
        raise UserError(f"toward steers an explorer that learns in imagination, and here {config.explorer} does not.")
    reward = rewards.resolve(toward, environment.name)
    if reward.needs_goal:
        raise UserError(
            f"toward takes a reward with no goal. Fix one, as with functools.partial({reward.name}, goal=...)."
        )
    return reward


def _possible_learners(config: Config, explorer: ExplorerSpec) -> set[str]:
    if config.learner != "auto":
        return {config.learner}
    with_model = {"imagination"} if explorer.imagination else set()
    return with_model if explorer.prefers_model else {*with_model, *explorer.online}


def _fitted(config: Config, learners: set[str], images: bool, episode_steps: int | None) -> dict[str, Any]:
    """The defaults that follow from the environment and the learner."""
    settings: dict[str, Any] = {}
    if config.episodes:
        longest = min(episode_steps or config.collect.episode_limit, config.collect.episode_limit)
        settings["steps"] = (config.episodes + config.collect.envs * ("imagination" in learners)) * longest
    if images:  # there is more to learn, and a velocity shows only after several frames
        settings["collect.actions_per_update"] = config.collect.actions_per_update / 2
        settings |= {"train.length": 2 * config.train.length, "train.batch": max(config.train.batch // 2, 1)}
    if learners == {"tabular"}:
        settings |= {f"save.{name}": _TABULAR_PACE * getattr(config.save, name) for name in ("every", "log_every")}
    return settings


def _check_sense(config: Config, explorer: ExplorerSpec, environment: EnvFactory) -> None:
    if config.task_weight and not explorer.follows_rewards:
        raise UserError(f"The {config.explorer} explorer cannot follow a reward. Use --task-weight with another.")
    if environment.origin == "model file" and (config.task_weight or config.stop_at_success):
        name = "task_weight" if config.task_weight else "stop_at_success"
        raise UserError(f"A model file has no reward, so {name} has nothing to go by. Give a reward to `adapt`.")
    if not (config.task_weight or config.bonus_weight):
        raise UserError("bonus_weight and task_weight are both 0, so the explorer has nothing to seek.")
    if config.noise and config.obs == "pixels":
        raise UserError("--noise is appended to the state, which --obs pixels hides. Use --obs both.")
    if config.devices * config.nodes > 1 and not (explorer.shareable and config.has_world_model):
        names = " or ".join(name for name, each in EXPLORERS.items() if each.shareable)
        raise UserError(f"--devices and --nodes share a world model, so they need --explorer {names}, in imagination.")
    least = config.train.length * (config.collect.envs if config.has_world_model else 1)
    if config.collect.capacity < least:
        raise UserError(
            f"collect.capacity cannot be {config.collect.capacity}: the replay must hold a sequence of train.length "
            f"steps from each environment, which is {least:,} in all."
        )
