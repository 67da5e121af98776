"""The newest experience on the training device, sampled with no help from the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode


class Batch(NamedTuple):
    """Sequences, [T, B, ...]. Row t holds an observation with the action and reward that led *into* it."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    terminal: Tensor
    """1 where the episode terminated. A time limit is not a termination."""
    first: Tensor
    """1 where nothing leads into the row: an episode's start, or the sequence's."""


class Replay:
    """A ring of rows, each linked to the one before it in its stream (an environment).

    So episodes are learned from while they are under way, whatever their length. Sequences run
    across the ends of episodes, and `first` marks the breaks.
    """

    def __init__(self, capacity: int, observation_size: int, action_size: int, device: torch.device) -> None:
        self._widths = [observation_size, action_size, 1, 1, 1]
        # Memory that is never written is never paged in.
        self._rows = torch.empty(capacity, sum(self._widths), device=device)
        self._previous = torch.empty(capacity, dtype=torch.long, device=device)
        self._written = torch.zeros((), dtype=torch.long, device=device)
        self._count = 0
        self._newest: dict[int, int] = {}

    def start(self, observations: dict[int, np.ndarray]) -> None:
        """Begin an episode in each of these streams."""
        if count := len(observations):
            zeros = np.zeros((count, self._widths[1] + 2))
            self._append(list(observations), [np.stack(list(observations.values())), zeros, np.ones(count)])

    def add(
        self, streams: list[int], observation: np.ndarray, action: np.ndarray, reward: np.ndarray, terminal: np.ndarray
    ) -> None:
        self._append(streams, [observation, action, reward, terminal, np.zeros(len(streams))])

    def add_episode(self, episode: Episode) -> None:
        observations, terminal = episode.flat_observations, np.zeros(len(episode))
        terminal[-1] = episode.terminated
        self.start({0: observations[0]})
        self.add([0] * len(episode), observations[1:], episode.unit_actions, episode.rewards, terminal)

    def sample(self, batch: int, length: int) -> Batch:
        capacity = len(self._rows)
        oldest = (self._written - capacity).clamp(min=0)
        ids = [oldest + torch.randint(2**62, (batch,), device=oldest.device) % (self._written - oldest)]
        for _ in range(length - 1):
            ids.append(self._previous[ids[-1] % capacity].maximum(oldest))
        places = torch.stack(ids[::-1]) % capacity
        observation, action, reward, terminal, first = self._rows[places].split(self._widths, -1)
        # A row whose predecessor has been overwritten follows from nothing.
        first = first.squeeze(-1).maximum(self._previous[places] < oldest)
        first[0].fill_(1)
        return Batch(observation.contiguous(), action.contiguous(), reward.squeeze(-1), terminal.squeeze(-1), first)

    def _append(self, streams: list[int], columns: list[np.ndarray]) -> None:
        capacity, device, previous = len(self._rows), self._rows.device, []
        for stream in streams:
            previous.append(self._newest.get(stream, -1))
            self._newest[stream] = self._count
            self._count += 1
        rows = np.column_stack(columns).astype(np.float32)[-capacity:]
        places = torch.arange(self._count - len(rows), self._count, device=device) % capacity
        self._rows[places] = torch.from_numpy(rows).to(device)
        self._previous[places] = torch.tensor(previous[-capacity:], device=device)
        self._written.fill_(self._count)
