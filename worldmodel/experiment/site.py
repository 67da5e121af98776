"""A run folder opened for use, with the environment, rewards and tracker that go with it."""

from contextlib import closing
from functools import cached_property
from pathlib import Path

from tasks import dmc, environments, rewards
from tasks.environments import Environment, Factory
from tasks.errors import UserError
from tasks.rewards import Reward, RewardLike
from worldmodel.experiment.tracking import Tracker
from worldmodel.model.world import WorldModel
from worldmodel.runs.checkpoints import frozen_model, read_tensors, section
from worldmodel.runs.config import stored_config
from worldmodel.runs.folder import RunFolder


class Site:
    def __init__(self, path: str | Path, env: str | Factory | None) -> None:
        self.folder, self._env = RunFolder(path), env
        self.config = stored_config(self.folder.manifest)
        self.env_name: str = self.folder.manifest["env"]

    @cached_property
    def tracker(self) -> Tracker:
        return Tracker(self.folder)

    def reward(self, reward: RewardLike) -> Reward:
        return rewards.resolve(reward, self.env_name, self.folder.spaces)

    def environment(self, reward: Reward) -> Environment:
        """Where `reward` is evaluated: its own task, or else the explored environment."""
        if reward.task:
            return environments.resolve(f"{dmc.PREFIX}{dmc.parse(self.env_name)[0]}-{reward.task}")
        return self._explored_environment

    def load_model(self, at: int | None = None) -> tuple[int, WorldModel]:
        """The averaged model, on the CPU, with the steps that it had seen: the newest, or one that was kept."""
        folder = self.folder
        if at is not None:
            if at not in (kept := folder.kept_steps()):
                raise UserError(f"No model was kept at {at:,} steps. Kept: {', '.join(map(str, kept)) or 'none'}.")
            return at, frozen_model(folder, self.config, read_tensors(folder.kept_model(at)))
        if not (folder.checkpoint.exists() and len(folder.episodes())):
            raise UserError(f"{folder.path} has saved no model and episodes yet. Its explore command resumes it.")
        weights, prefix = section("weights", read_tensors(folder.checkpoint)), "learner.average."
        average = {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}
        return folder.progress().steps, frozen_model(folder, self.config, average)

    @cached_property
    def _explored_environment(self) -> Environment:
        # A name with a colon imports a module. The folder's word alone is never enough for that.
        if self._env is None and ":" in self.env_name:
            raise UserError(
                f"{self.folder.path} explored your own environment, {self.env_name}, and a run folder never "
                "imports code. Name it again with --env, or env= in Python."
            )
        environment = environments.resolve(self._env or self.env_name)
        if environment.name != self.env_name and ":" not in self.env_name + environment.name:
            raise UserError(f"{self.folder.path} explored {self.env_name}, not {environment.name}.")
        with closing(environment.make()) as env:
            if environments.spaces_of(env) != self.folder.spaces:
                raise UserError(f"{environment.name} has other spaces than those that {self.folder.path} explored.")
        return environment
