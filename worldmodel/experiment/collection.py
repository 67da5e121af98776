"""Acting in the environments, and storing what happens."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from planners.agent import Agent
from tasks.batch import EnvironmentBatch, episode_seed
from tasks.episodes import Episode
from tasks.errors import UserError
from worldmodel.nn.capture import Captured
from worldmodel.replay.buffer import Replay
from worldmodel.replay.store import EpisodeStore
from worldmodel.runs.config import Config


class Collector:
    """Works in rounds of one action for each environment: `start_round`, other work, `finish_round`.

    The learner runs in between, so what it samples is always exactly one round old, however fast the workers are.
    """

    def __init__(
        self, environments: EnvironmentBatch, agent: Agent, replay: Replay, store: EpisodeStore, config: Config
    ) -> None:
        self._environments, self._agent, self._replay, self.store = environments, agent, replay, store
        self._config = config
        self.steps = self.actions = 0
        self.returns: list[float] = []
        """The recorded returns of episodes that ended since this was last cleared."""
        for episode in store.read(snapshots=False):
            replay.add_episode(episode)
            self.steps += episode.steps
            self.actions += len(episode)

        size, device = environments.size, agent.model.device
        self._begun: Counter[int] = Counter()
        self._resumed_at = len(store)
        self._state = agent.initial(size)
        self._observation = torch.zeros(size, len(agent.model.standardiser.mean), device=device)
        self._first = torch.ones(size, device=device)
        self._choose = Captured(self._act, device)
        self._begin(list(range(size)))

    def start_round(self) -> None:
        config, repeat = self._config, self._config.action_repeat or 1
        if self.steps < config.collect.prefill:
            self._state.action.uniform_(-1, 1)
        else:
            self._choose()
        self._chosen = self._state.action.cpu().numpy().copy()
        if not np.isfinite(self._chosen).all():
            raise FloatingPointError(f"Training diverged: an action was not finite at step {self.steps:,}.")
        # The last round leaves some environments out, to end on the budget.
        count = min(self._environments.size, math.ceil((config.steps - self.steps) / repeat))
        self._environments.start_step(dict(enumerate(self._chosen[:count])), clock=self.steps + count * repeat)

    def finish_round(self) -> None:
        outcomes = self._environments.finish_step()
        observation, reward, terminal, steps, episodes = zip(*outcomes.values(), strict=True)
        if self._config.task_weight and not np.isfinite(reward).all():
            raise UserError(f"The environment's reward was not finite at step {self.steps:,}, and task_weight uses it.")
        count, observations = len(outcomes), np.stack(observation)
        self._replay.add(list(outcomes), observations, self._chosen[:count], np.array(reward), np.array(terminal))
        self.steps += sum(steps)
        self.actions += count
        self._observation[:count] = self._tensor(observations)
        self._first.zero_()
        ended = {index: episode for index, episode in enumerate(episodes) if episode}
        for episode in ended.values():
            self._keep(episode)
        if ended:
            self._begin(list(ended))

    def cut(self) -> None:
        """Store the episodes under way as they are. No round may follow."""
        for episode in self._environments.cut():
            self.store.append(episode)

    def _act(self) -> None:
        state = self._agent.step(self._state, self._observation, self._first, explore=True)
        for kept, new in zip(self._state, state, strict=True):
            kept.copy_(new)

    def _begin(self, indices: list[int]) -> None:
        self._begun.update(indices)
        seeds = {i: episode_seed(self._config.seed, self._resumed_at, i, self._begun[i]) for i in indices}
        observations = self._environments.reset(seeds)
        self._replay.start(observations)
        self._observation[indices] = self._tensor(np.stack(list(observations.values())))
        self._first[indices] = 1

    def _keep(self, episode: Episode) -> None:
        self.store.append(episode)
        self.returns.append(float(episode.step_rewards.sum()))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._first.device)
