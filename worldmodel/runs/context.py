"""A run folder opened for use, with the environment and rewards that go with it."""

from contextlib import closing
from functools import cached_property
from pathlib import Path

from tasks.envs import dmc, registry
from tasks.envs.registry import EnvFactory, Factory
from tasks.errors import UserError
from tasks.rewards import base as rewards
from tasks.rewards.base import Reward, RewardLike
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import stored_config

_NAMED_AGAIN = (":", ".xml")
"""What marks a name that would import a module or read a file. The folder's word alone is never enough for that."""


class RunContext:
    def __init__(self, path: str | Path, env: str | Factory | None) -> None:
        self.folder, self._env = RunFolder(path), env
        self.config = stored_config(self.folder.manifest)
        self.env_name: str = self.folder.manifest["env"]

    def reward(self, reward: RewardLike) -> Reward:
        return rewards.resolve(reward, self.env_name)

    def environment(self, reward: Reward | None = None) -> EnvFactory:
        """Where `reward` is evaluated: its own task, or else the explored environment."""
        if reward and reward.task:
            return self._resolve(f"{dmc.PREFIX}{dmc.parse(self.env_name)[0]}-{reward.task}")
        return self._explored_environment

    def simulated(self, rewards: list[Reward]) -> EnvFactory | None:
        """The explored environment, if any of these rewards needs its simulator."""
        return self._explored_environment if any(reward.reads_simulator for reward in rewards) else None

    def steps(self, at: int | None) -> int:
        """`at`, once checked, or else all that were saved."""
        folder, saved = self.folder, self.folder.progress()
        if not (saved.steps and len(folder.episodes())):
            raise UserError(f"{folder.path} has saved no model and episodes yet. Its explore command resumes it.")
        if at is not None and self.config.learner == "imagination" and at not in (kept := folder.kept_steps()):
            raise UserError(f"No model was kept at {at:,} steps. Kept: {', '.join(map(str, kept)) or 'none'}.")
        if at is not None and at > saved.steps:
            raise UserError(f"{folder.path} has only {saved.steps:,} steps, not {at:,}.")
        return at or saved.steps

    def _resolve(self, env: str | Factory) -> EnvFactory:
        return registry.resolve(env, self.folder.manifest["env_kwargs"], self.config.view())

    @cached_property
    def _explored_environment(self) -> EnvFactory:
        if self._env is None and any(mark in self.env_name for mark in _NAMED_AGAIN):
            raise UserError(
                f"{self.folder.path} explored your own environment, {self.env_name}, and a run folder never "
                "imports code. Name it again with --env, or env= in Python."
            )
        environment = self._resolve(self._env or self.env_name)
        if environment.name != self.env_name and ":" not in self.env_name + environment.name:
            raise UserError(f"{self.folder.path} explored {self.env_name}, not {environment.name}.")
        with closing(environment.make()) as env:
            if registry.spaces_of(env) != self.folder.spaces:
                raise UserError(f"{environment.name} has other spaces than those that {self.folder.path} explored.")
        return environment
