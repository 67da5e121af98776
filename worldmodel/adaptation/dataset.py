"""Episodes encoded once and labelled with M rewards: all that adapting reads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from worldmodel.core.world_model import WorldModel

_ROWS_AT_ONCE, _VALUES_AT_ONCE = 50_000, 200_000_000
_SPREAD_EVERY = 10
_LARGEST_HALF = torch.finfo(torch.float16).max


class LatentDataset(NamedTuple):
    """One row for each action: the state that it led to, and what came with that.

    An episode's rows are consecutive, so row i + 1 follows row i wherever their `episode` is the same.
    """

    latent: Tensor
    """[N, F], in half precision. `states` reads it."""
    action: Tensor
    """[N, A], the unit action that led into the row's state."""
    rewards: Tensor
    """[M, N], in float64: a small reward may ride on a large constant."""
    terminal: Tensor
    episode: Tensor
    """[N], the row's episode's number."""
    starts: Tensor
    """The first states of the episodes that began at one of the task's own."""
    spread: float
    """The ensemble's mean disagreement on these transitions."""

    def states(self, rows: Tensor) -> Tensor:
        """The latent states [..., F] of `rows` [...], in float32."""
        return self.latent[rows].float()

    def offsets(self, may_end: Sequence[bool]) -> Tensor:
        """What terminating is worth for ever, [M, 1]: nothing, or for a reward that may not gain by it, the worst seen.

        Where episodes never terminate any offset gives the same task, and the mean suits the networks best.
        """
        if not self.terminal.any():
            return self.rewards.mean(1, keepdim=True)
        worst = self.rewards.amin(1, keepdim=True).clamp(max=0)
        return worst.masked_fill(torch.tensor(may_end, device=worst.device)[:, None], 0)

    def weights(self, rewarded: float) -> Tensor:
        """[M, N] chances: uniform, but for the share `rewarded`, which goes by reward above the mean."""
        above = (self.rewards - self.rewards.mean(1, keepdim=True)).clamp(min=0) + 1e-300
        return (1 - rewarded) / len(self.latent) + rewarded * above / above.sum(1, keepdim=True)


def encode(model: WorldModel, episodes: Iterable[Episode], labels: list[np.ndarray]) -> LatentDataset:
    """`labels` holds each episode's rewards, [T, M]."""
    lengths, device = torch.tensor([len(label) for label in labels]), model.device
    rows = int(lengths.sum())
    latent = torch.empty(rows, model.latent_size, dtype=torch.float16, device=device)
    action, terminal = torch.empty(rows, model.action_size, device=device), torch.zeros(rows, device=device)
    starts, spreads, end = [], [], 0
    for group in _groups(episodes):
        for episode, states in zip(group, model.encode_many(group), strict=True):
            latent[end : end + len(episode)] = states[1:].clamp(-_LARGEST_HALF, _LARGEST_HALF)
            action[end : end + len(episode)] = torch.as_tensor(episode.unit_actions)
            end += len(episode)
            terminal[end - 1] = episode.terminated
            if not episode.restored:
                starts.append(states[0].clone())
            spreads.append(model.disagreement(states[:-1:_SPREAD_EVERY], episode.unit_actions[::_SPREAD_EVERY]))
    rewards = torch.as_tensor(np.concatenate(labels).T.copy(), device=device)
    numbers = torch.repeat_interleave(lengths).to(device)
    return LatentDataset(
        latent, action, rewards, terminal, numbers, torch.stack(starts), torch.cat(spreads).mean().item()
    )


def sample_indices(cumulative: Tensor, count: int) -> Tensor:
    """[M, count] rows, by weights whose running sums are `cumulative` [M, N]."""
    chance = torch.rand(len(cumulative), count, dtype=cumulative.dtype, device=cumulative.device)
    return torch.searchsorted(cumulative, chance * cumulative[:, -1:]).clamp(max=cumulative.shape[1] - 1)


def _groups(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    """As many episodes at a time as fit in a bounded array when padded to the longest."""
    group: list[Episode] = []
    longest = 0
    for episode in episodes:
        most = min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // episode.spaces.observation_size)
        if group and (len(group) + 1) * max(longest, len(episode)) > most:
            yield group
            group, longest = [], 0
        group.append(episode)
        longest = max(longest, len(episode))
    yield group
