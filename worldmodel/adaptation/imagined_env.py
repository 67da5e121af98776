"""The world model as a Gymnasium environment."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.error import ResetNeeded

from planners.latent_policy import noise_share
from planners.reward_head import RewardHead
from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.relabel import computed_reward
from worldmodel.adaptation.cache import labelled_replay
from worldmodel.adaptation.labels import label_episodes
from worldmodel.adaptation.observability import check_observable
from worldmodel.adaptation.task_module import TaskModule
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.context import RunContext
from worldmodel.training.signals import deferred_signals

_MOST_START_VALUES = 50_000_000


class ImaginedEnv(gymnasium.Env[Any, Any]):
    """Episodes begin where explored ones did, and from there on the model alone decides what happens.

    One step is one of the agent's actions, which the real environment holds for `action_repeat` steps.
    `info["disagreement"]` is the ensemble's spread over that step: the higher, the less it can be trusted.
    """

    def __init__(self, context: RunContext, model: WorldModel, reward: Reward | RewardHead) -> None:
        self._model, self._reward, self._limit = model, reward, context.episode_actions
        self.observation_space, self.action_space = copy.deepcopy((model.spaces.observation, model.spaces.action))
        self.action_repeat, self._noise = context.config.repeat, noise_share(context.config.adapt.actor, model)
        starts, self._terminates = list[np.ndarray](), False
        for episode in context.folder.episodes().read(without=["snapshots"]):
            self._terminates |= episode.terminated
            if not episode.restored and len(starts) * model.spaces.observation_size < _MOST_START_VALUES:
                starts.append(episode.flat_observations[0].copy())
        self._starts, self._steps = starts, -1

    @torch.no_grad()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options={"observation": ...}` begins at that observation."""
        super().reset(seed=seed)
        spaces, given = self._model.spaces, (options or {}).get("observation")
        self._start = (
            self._starts[self.np_random.integers(len(self._starts))] if given is None else spaces.flatten(given)
        )
        self._latent, self._steps = self._model.start(torch.tensor(self._start, dtype=torch.float32)[None]), 0
        self._observation = spaces.unflatten(self._start)
        return copy.deepcopy(self._observation), {}

    @torch.no_grad()
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._steps < 0:
            raise ResetNeeded("Call reset before step.")
        model, before = self._model, self._observation
        if not (unit := model.unit_actions([action]).clamp(-1, 1)).isfinite().all():
            raise UserError(f"The action {action!r} is not finite.")
        info = {"disagreement": model.disagreement(self._latent, unit).item()}
        noise = self._noise * torch.from_numpy(self.np_random.standard_normal(model.dynamics.noise_size, np.float32))
        self._latent, self._steps = model.dynamics.imagine_step(self._latent, unit, noise), self._steps + 1
        self._observation = model.spaces.nearest(model.decode(self._latent)[0].numpy(), self._start)
        terminated = self._terminates and self.np_random.random() > model.continues(self._latent).item()
        if isinstance(self._reward, RewardHead):
            reward = self._reward.predict(self._latent[None], terminal=torch.tensor(float(terminated))).item()
        else:
            assert self._reward.function
            given = copy.deepcopy((before, action, self._observation))
            reward = self.action_repeat * self._reward.compute(self._reward.function, *given)
        return copy.deepcopy(self._observation), reward, terminated, self._steps >= self._limit, info


def imagined_env(context: RunContext, model: WorldModel, reward: Reward) -> ImaginedEnv:
    """A reward of observations is called on the imagined ones. Any other needs the simulator, so a head learns it."""
    reward.check_has_no_need_of_goals()
    if reward.reads == "record" and model.spaces.goal:
        reward = computed_reward(context.environment())
    return ImaginedEnv(context, model, reward if reward.reads == "transition" else _fitted_head(context, model, reward))


def _fitted_head(context: RunContext, model: WorldModel, reward: Reward) -> RewardHead:
    config, store, steps = context.config.override({"adapt.updates": 0}), context.folder.episodes(), context.steps(None)
    labels = label_episodes(context, store, [reward], config, steps)

    def look_into(_: int) -> None:
        check_observable(reward.name, store.read(steps, ["snapshots"]), [each[:, 0] for each in labels.values()])

    with compute_context(config.compute, config.seed) as device, tempfile.TemporaryDirectory() as scratch:
        there = copy.deepcopy(model).to(device)
        dataset = labelled_replay(context.folder, store, there, steps, labels)
        module = TaskModule(Path(scratch, "head"), there, dataset, config.adapt, [True], look_into)
        with deferred_signals() as interruption:
            module.run(interruption)
    return TaskPolicy.stored(model, config.adapt, module.task.shape, module.task.member_state(0)).reward
