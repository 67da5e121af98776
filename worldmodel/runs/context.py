"""A run folder opened for use, with the environment and rewards that go with it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from tasks.envs import dmc, identity, registry
from tasks.envs.registry import EnvFactory, Factory
from tasks.errors import UserError
from tasks.rewards import base as rewards
from tasks.rewards.base import Reward, RewardLike
from worldmodel.runs.config import DATASET
from worldmodel.runs.episode_store import BULK
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import stored_config

_REPLAYED_EPISODES = 2


class RunContext:
    def __init__(self, path: str | Path, env: str | Factory | None) -> None:
        self.folder, self.given_env = RunFolder(path), env
        self.config = stored_config(self.folder.manifest)
        self.env_name: str = self.folder.manifest["env"]

    @property
    def label(self) -> str:
        """What a policy from this run's experience alone is called."""
        manifest = self.folder.manifest
        inherited = manifest["start_from"]["label"] if manifest.get("start_from") else "zero-shot"
        if self.config.task_weight or inherited == "supervised":
            return "supervised"
        # Nothing is known of how a dataset was gathered, so what follows from one is not called zero-shot.
        return "steered" if manifest.get("toward") else "offline" if self.config.explorer == DATASET else inherited

    @cached_property
    def episode_actions(self) -> int:
        """How many actions an evaluated episode has, unless it terminates."""
        config, steps = self.config, self.folder.manifest["episode_steps"]
        if not steps:  # the environment states no time limit, but may have shown one
            episodes = self.folder.episodes().read(without=BULK)
            if shown := [len(each) for each in episodes if each.truncated or config.explorer == DATASET]:
                return max(shown)
        limit = config.collect.episode_limit
        return int(-(-min(steps or limit, limit) // config.repeat))

    def reward(self, reward: RewardLike) -> Reward:
        return rewards.resolve(reward, self.env_name)

    def environment(self, reward: Reward | None = None) -> EnvFactory:
        """Where `reward` is learned: its own task, or else the explored environment. Any other is refused."""
        if reward and reward.task:
            return self._resolve(f"{dmc.PREFIX}{dmc.parse(self.env_name)[0]}-{reward.task}")
        return self._explored_environment

    def evaluation_env(
        self, reward: Reward | None = None, env_kwargs: Mapping[str, Any] | str | None = None
    ) -> tuple[EnvFactory, str | None]:
        """Where `reward` is evaluated, and that environment's name if it is not the explored one.

        Another environment only needs the same spaces. Telling the two apart may take some steps in it.
        `env_kwargs` are laid over the run's.
        """
        stored, given = self.folder.manifest["env_kwargs"], registry.checked_kwargs(env_kwargs)
        changed = {name: value for name, value in sorted(given.items()) if stored.get(name, ...) != value}
        is_another = self.given_env is not None and self._differs_when_stepped
        other = self._given_environment if is_another else self.environment(reward)
        if not (is_another or changed):
            return other, None
        if changed:
            other = replace(other, factory=partial(other.factory, **changed))
            self._check_spaces(other)
        varying = () if other.builtin else tuple(identity.identify(other)["varying"])
        name = other.name.removeprefix("mujoco:").removeprefix("python:")
        return replace(other, varying=varying), ", ".join([name, *map(_shown, changed.items())])

    def simulated(self, rewards: list[Reward]) -> EnvFactory | None:
        """The explored environment, if any of these rewards needs its simulator."""
        return self._explored_environment if any(reward.reads_simulator for reward in rewards) else None

    def steps(self, at: int | None) -> int:
        """The step count to adapt from: `at` if the run can go back to it, and by default all that were saved."""
        folder, saved = self.folder, self.folder.progress()
        if not (saved.steps and len(folder.episodes())):
            raise UserError(f"{folder.path} has saved no model and episodes yet. Its explore command resumes it.")
        if at is not None and self.config.has_world_model and at not in (kept := folder.kept_steps()):
            raise UserError(f"No model was kept at {at:,} steps. Kept: {', '.join(map(str, kept)) or 'none'}.")
        if at is not None and at > saved.steps:
            raise UserError(f"{folder.path} has only {saved.steps:,} steps, not {at:,}.")
        return at or saved.steps

    def _resolve(self, env: str | Factory) -> EnvFactory:
        environment = registry.resolve(env, self.folder.manifest["env_kwargs"], self.config.view())
        if environment.builtin:
            return environment
        # A learner with no world model explored in one instance, whatever collect.envs says.
        return replace(environment, most_open=self.config.collect.envs if self.config.has_world_model else 1)

    @cached_property
    def _given_environment(self) -> EnvFactory:
        """The environment that the user named, or else the run's own if it can be made without importing code."""
        if self.given_env is None and not registry.is_known(self.env_name):
            raise UserError(
                f"{self.folder.path} explored your own environment, {self.env_name}, and a run folder never "
                "imports code. Name it again with --env, or env= in Python."
            )
        environment = self._resolve(self.given_env or self.env_name)
        self._check_spaces(environment)
        return environment

    def _check_spaces(self, environment: EnvFactory) -> None:
        with closing(environment.make()) as env:
            if registry.spaces_of(env) != self.folder.spaces:
                raise UserError(f"{environment.name} has other spaces than those that {self.folder.path} explored.")

    @cached_property
    def _explored_environment(self) -> EnvFactory:
        environment = self._given_environment
        if found := env_differences(self.folder, environment, replay=False):
            raise UserError(
                f"{environment.name} is not the environment that {self.folder.path} explored: {'; '.join(found)}. "
                "Give the explored one, or explore this one into a new folder. Only evaluation can use another."
            )
        stored = self.folder.manifest.get("env_identity")
        return replace(environment, name=self.env_name, varying=tuple(stored["varying"] if stored else ()))

    @cached_property
    def _differs_when_stepped(self) -> bool:
        return bool(env_differences(self.folder, self._given_environment, replay=True))


def _shown(argument: tuple[str, Any]) -> str:
    """Text may be a secret, so a checksum stands for it."""
    name, text = argument[0], json.dumps(argument[1])
    return f"{name}=#{hashlib.sha256(text.encode()).hexdigest()[:4]}" if '"' in text else f"{name}={text}"


def env_differences(folder: RunFolder, environment: EnvFactory, replay: bool) -> list[str]:
    """What shows that `environment`, which has the run's spaces, is not the explored one.

    It is reset, and with `replay` it also takes the first stored actions again.
    """
    name, stored = folder.manifest["env"], folder.manifest.get("env_identity")
    if registry.is_known(name):
        explored = registry.resolve(name, folder.manifest["env_kwargs"])
        if name != environment.name and registry.is_known(environment.name):
            return [f"the run explored {name}"]
        if explored.builtin and environment.builtin:
            return []
        stored = identity.identify(explored) if explored.builtin else stored
    if stored and (found := identity.differences(environment, stored)):
        return found
    if not (replay or stored is None):
        return []
    early = list(islice(folder.episodes().read(start=folder.inherited.episodes), 2 * _REPLAYED_EPISODES))
    if stored is None and environment.origin == "model file" and name.startswith("mujoco:"):
        # Format 1 drew other start states, so its actions would now lead elsewhere.
        return identity.restored_differences(environment, early[0]) if early else []
    # Only an instance's first episode is sure not to depend on earlier ones.
    episodes = [each for each in early if not (each.began or each.restored)][:_REPLAYED_EPISODES]
    if not replay:  # format 1 stored no identity, and its first observations stand in for one
        episodes = [each.until(0) for each in episodes if not each.spaces.images]
    return identity.replay_differences(environment, episodes)
