"""The newest experience on the training device, sampled with no help from the host."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from tasks.spaces.observations import Spaces

NO_ROW = -1


class Batch(NamedTuple):
    """Sequences, [T, B, ...]. Row t holds an observation with the action and reward that led *into* it."""

    observation: Tensor
    """uint8 if it holds nothing but images."""
    action: Tensor
    reward: Tensor
    terminal: Tensor
    """1 where the episode terminated. A time limit is not a termination."""
    first: Tensor
    """1 where nothing leads into the row: an episode's start, or that of a sequence which is not carried on."""


class ReplayBuffer:
    """A ring of rows, each linked to the ones before and after it from the same environment.

    So episodes are learned from while they are under way, whatever their length. Sequences run
    across the ends of episodes, and `first` marks the breaks. Pixels stay uint8; given a folder
    to `spill` into, they lie in a temporary file there.
    """

    def __init__(self, capacity: int, spaces: Spaces, device: torch.device, spill: Path | None = None) -> None:
        self._spaces, self._widths = spaces, [spaces.vector_size, spaces.action_size, 1, 1, 1]
        # Memory that is never written is never paged in.
        self._rows = torch.empty(capacity, sum(self._widths), device=device)
        self._previous, self._next = (torch.empty(capacity, dtype=torch.long, device=device) for _ in range(2))
        self.on_disk = bool(spill and spaces.images)
        if self.on_disk:
            with tempfile.TemporaryFile(dir=spill) as file:
                self._pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=(capacity, spaces.pixel_size)))
        else:
            self._pixels = torch.empty(capacity, spaces.pixel_size, dtype=torch.uint8, device=device)
        self._order = torch.as_tensor(np.argsort(np.argsort(spaces.is_pixel, kind="stable")), device=device)
        self._written = torch.zeros((), dtype=torch.long, device=device)
        self._count = 0
        self._newest: dict[int, int] = {}

    def start(self, observations: dict[int, np.ndarray]) -> None:
        """Begin an episode in each of these environments."""
        if count := len(observations):
            zeros = np.zeros((count, self._widths[1] + 2))
            self._append(list(observations), np.stack(list(observations.values())), [zeros, np.ones(count)])

    def add(
        self,
        env_indices: list[int],
        observation: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
    ) -> None:
        self._append(env_indices, observation, [action, reward, terminal, np.zeros(len(env_indices))])

    def relabel(self, env_index: int, rewards: np.ndarray) -> None:
        """Replace the rewards of that environment's newest actions, as far as the ring still holds them."""
        capacity, ids = len(self._rows), [self._newest[env_index]]
        while len(ids) < len(rewards) and (before := int(self._previous[ids[-1] % capacity])) >= self._count - capacity:
            ids.append(before)
        values = torch.tensor(rewards[::-1][: len(ids)].copy(), dtype=torch.float32, device=self._rows.device)
        self._rows[[each % capacity for each in ids], sum(self._widths[:2])] = values

    def add_episode(self, episode: Episode) -> None:
        self._append([0] * (len(episode) + 1), episode.flat_observations, _columns(episode))

    def rebuild(self, outlines: Sequence[tuple[int, int, int]], episodes: Iterable[Episode]) -> None:
        """Lay `episodes` out row for row as collecting them did. `outlines` has their env_index, began and length.

        In each round, the rows that actions led to came first, and then those of new episodes, each by environment.
        """
        if not outlines:
            return
        envs = 1 + max(env_index for env_index, _, _ in outlines)
        keys = [
            (2 * (began + np.arange(length + 1)) + (np.arange(length + 1) == 0)) * envs + env_index
            for env_index, began, length in outlines
        ]
        ids = np.concatenate(keys).argsort(kind="stable").argsort()
        self._count = len(ids)
        for episode, own in zip(episodes, np.split(ids, np.cumsum([len(each) for each in keys])[:-1]), strict=True):
            previous = np.r_[self._newest.get(episode.env_index, NO_ROW), own[:-1]]
            self._write(own, previous, episode.flat_observations, _columns(episode))
            self._newest[episode.env_index] = int(own[-1])

    def sample(self, batch: int, length: int, ends: Tensor | None = None, carried: float = 0) -> Batch:
        """With the chance `carried`, a sequence goes on from its row in `ends` [B], which moves on to its last row."""
        capacity = len(self._rows)
        oldest = (self._written - capacity).clamp(min=0)
        ids = [oldest + torch.randint(2**62, (batch,), device=oldest.device) % (self._written - oldest)]
        for _ in range(length - 1):
            ids.append(self._previous[ids[-1] % capacity].maximum(oldest))
        rows, is_new = torch.stack(ids[::-1]), torch.ones_like(ids[0], dtype=torch.bool)
        if ends is not None and carried:
            ids = [ends]
            for _ in range(length):
                ids.append(self._next[ids[-1] % capacity])
            onward = torch.stack(ids)
            is_new = (onward.amin(0) < oldest) | (ends >= self._written) | (torch.rand_like(ends.float()) >= carried)
            rows = torch.where(is_new, rows, onward[1:])
            ends.copy_(rows[-1])
        indices = rows % capacity
        observation, action, reward, terminal, first = self._rows[indices].split(self._widths, -1)
        if self._spaces.images:
            pixels = self._pixels[indices.to(self._pixels.device)].to(indices.device)
            observation = torch.cat([observation, pixels], -1)[..., self._order] if self._widths[0] else pixels
        # A row whose predecessor has been overwritten follows from nothing.
        first = first.squeeze(-1).maximum(self._previous[indices] < oldest)
        first[0].masked_fill_(is_new, 1)
        return Batch(observation.contiguous(), action.contiguous(), reward.squeeze(-1), terminal.squeeze(-1), first)

    def _append(self, env_indices: list[int], observations: np.ndarray, columns: list[np.ndarray]) -> None:
        previous = []
        for env_index in env_indices:
            previous.append(self._newest.get(env_index, NO_ROW))
            self._newest[env_index] = self._count
            self._count += 1
        self._write(np.arange(self._count - len(env_indices), self._count), np.array(previous), observations, columns)

    def _write(
        self, ids: np.ndarray, previous: np.ndarray, observations: np.ndarray, columns: list[np.ndarray]
    ) -> None:
        kept, linked = (each >= max(self._count - len(self._rows), 0) for each in (ids, previous))
        vector, pixels = self._spaces.split(observations)
        rows = np.column_stack([vector, *columns]).astype(np.float32)
        indices = torch.from_numpy(ids[kept] % len(self._rows))
        for table, values in ((self._rows, rows), (self._previous, previous), (self._pixels, pixels)):
            table[indices.to(table.device)] = torch.from_numpy(values[kept]).to(table.device)
        self._next[indices.to(self._next.device)] = NO_ROW
        before, after = (torch.from_numpy(each[linked]).to(self._next.device) for each in (previous, ids))
        self._next[before % len(self._rows)] = after
        self._written.fill_(self._count)


def _columns(episode: Episode) -> list[np.ndarray]:
    """Action, reward, terminal and first, for each of its T + 1 rows."""
    rows = np.arange(len(episode) + 1)
    action = np.pad(episode.unit_actions, ((1, 0), (0, 0)))
    return [action, np.r_[0, episode.rewards], (rows == len(episode)) & episode.terminated, rows == 0]
