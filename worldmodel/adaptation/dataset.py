"""Episodes encoded once and labelled with M rewards: all that adapting reads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from worldmodel.core.world_model import WorldModel

_ROWS_AT_ONCE, _VALUES_AT_ONCE = 50_000, 200_000_000
_SPREAD_EVERY, _FEW_ROWS = 10, 100
_HINDSIGHT_SHARE, _HINDSIGHT_ACTIONS = 0.5, 20
_LARGEST_HALF = torch.finfo(torch.float16).max


class GoalLabels(NamedTuple):
    labelled: Tensor
    """[K, N, G], the goals that each row was labelled for. The first were drawn at random."""
    rewards: Tensor
    """[K, N]"""
    reached: Tensor
    """[N, G], a goal that each row achieves, or comes near."""
    pool: Tensor
    """[P, G], a sample of the goals."""
    last: Tensor
    """[N], the last row of each row's episode."""

    def draw(self, *shape: int) -> Tensor:
        return self.pool[torch.randint(len(self.pool), shape, device=self.pool.device)]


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
    violated: Tensor | None = None
    """[K, N], 1 where the action broke the constraint. K is 1 without goals."""
    goals: GoalLabels | None = None

    def with_labels(self, labels: list[np.ndarray], avoids: bool) -> "LatentDataset":
        """From each episode's [T, M]. With `avoids`, the last column is the constraint's."""
        values = torch.as_tensor(np.concatenate(labels).T.copy(), device=self.latent.device)
        return self._replace(
            rewards=values[: len(values) - avoids], violated=(values[-1:] > 0).float() if avoids else None
        )

    def labels_at(self, rows: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """For `rows` [M, B]: one of the goals that each was labelled for, its reward, and whether it violated."""
        if not self.goals:
            return None, self.rewards.gather(1, rows), None if self.violated is None else self.violated[0, rows]
        at = torch.randint_like(rows, len(self.goals.rewards)), rows
        return self.goals.labelled[at], self.goals.rewards[at], None if self.violated is None else self.violated[at]

    def goals_from(self, rows: Tensor) -> Tensor | None:
        """Goals to practise from these rows: any, or in hindsight one that the episode went on to reach."""
        if not self.goals:
            return None
        chance, ahead = torch.rand(2, *rows.shape, device=rows.device)
        later = torch.minimum(rows + (-_HINDSIGHT_ACTIONS * (1 - ahead).log()).long(), self.goals.last[rows])
        return torch.where(
            chance[..., None] < _HINDSIGHT_SHARE, self.goals.reached[later], self.goals.draw(*rows.shape)
        )

    def states(self, rows: Tensor) -> Tensor:
        """The latent states [..., F] of `rows` [...], in float32."""
        return self.latent[rows].float()

    def spread_rows(self, count: int) -> Tensor:
        """So many rows, evenly from the first to the last."""
        return torch.linspace(0, len(self.latent) - 1, count, dtype=torch.float64, device=self.latent.device).long()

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

    def weights_by_rank(self) -> Tensor:
        """[M, N] chances: about the same for the best hundred rows, the next thousand, and so on."""
        as_good = len(self.latent) - torch.searchsorted(self.rewards.sort().values, self.rewards.contiguous())
        weights = 1 / (as_good.double() + _FEW_ROWS)
        return weights / weights.sum(1, keepdim=True)


class EncodedEpisodes(NamedTuple):
    """All of a dataset that no reward changes, on the CPU. The first two have N rows, and the others E episodes."""

    latent: Tensor
    action: Tensor
    length: Tensor
    first: Tensor
    """[E, F], the state before the first action."""
    terminated: Tensor
    restored: Tensor
    spread: Tensor
    """The ensemble's mean disagreement."""

    def labelled(
        self, labels: list[np.ndarray], device: torch.device, chosen: Tensor | None = None, avoids: bool = False
    ) -> LatentDataset:
        """`labels` are for each episode, or for those for which `chosen` [E] is true."""
        some = slice(None) if chosen is None or chosen.all() else chosen  # a slice copies nothing
        rows = some if isinstance(some, slice) else some.repeat_interleave(self.length)
        length, terminal = self.length[some], torch.zeros(int(self.length[some].sum()))
        terminal[length.cumsum(0) - 1] = self.terminated[some].float()
        numbers = torch.repeat_interleave(length)
        parts = self.latent[rows], self.action[rows], torch.empty(0), terminal, numbers, self.first[~self.restored]
        spread = (self.spread[some] * length).sum() / length.sum()
        return LatentDataset._make([*(part.to(device) for part in parts), spread.item(), None, None]).with_labels(
            labels, avoids
        )


def encode(model: WorldModel, episodes: Iterable[Episode], labels: list[np.ndarray]) -> LatentDataset:
    """`labels` holds each episode's rewards, [T, M]."""
    return encode_episodes(model, episodes).labelled(labels, model.device)


@torch.no_grad()
def encode_episodes(model: WorldModel, episodes: Iterable[Episode]) -> EncodedEpisodes:
    latent, parts = bytearray(), []  # it grows in place, where joining tensors would need twice the memory
    for group in _groups(episodes):
        states, lengths = model.encode_many(group), [len(episode) for episode in group]
        for each in states:
            latent += each[1:].clamp(-_LARGEST_HALF, _LARGEST_HALF).half().cpu().numpy().tobytes()
        actions = [torch.as_tensor(episode.unit_actions) for episode in group]
        before = torch.cat([each[:-1:_SPREAD_EVERY] for each in states])
        taken = [each[::_SPREAD_EVERY] for each in actions]
        spreads = model.disagreement(before, torch.cat(taken)).split([len(each) for each in taken])
        flags = torch.tensor([(episode.terminated, episode.restored) for episode in group], dtype=torch.bool)
        first, spread = torch.stack([each[0] for each in states]), torch.stack([each.mean() for each in spreads])
        parts.append((torch.cat(actions), torch.tensor(lengths), first.cpu(), *flags.T, spread.cpu()))
    rows = torch.frombuffer(latent, dtype=torch.float16).view(-1, model.latent_size)
    return EncodedEpisodes(rows, *map(torch.cat, zip(*parts, strict=True)))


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
