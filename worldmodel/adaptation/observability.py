"""Refusing a reward that does not follow from what the agent observes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from tasks.episodes import Episode
from tasks.errors import UserError
from worldmodel.core.nn.layers import MLP
from worldmodel.core.nn.soap import Soap

SUSPECT_ERROR = 0.8
"""A reward head's held-out error, over a constant's, above which the reward is looked into."""
_HOPELESS_ERROR, _HOPELESS_IF_SLOW = 0.9, 0.75
_FOLDS, _UNITS, _UPDATES, _BATCH = 4, 64, 300, 128
_FEWEST_ROWS, _AMPLE_ROWS, _MOST_ROWS = 900, 20_000, 50_000
_RARE_KURTOSIS, _SLOW_CHANGE = 12, 0.02


def check_observable(name: str, episodes: Iterable[Episode], labels: Sequence[np.ndarray]) -> None:
    """The world model may be at fault, so small networks read the observations themselves, with cross-validation.

    `labels` are [T] for each episode. Nothing is concluded about a rare reward, from little data, or from images.
    """
    rewards = np.concatenate(labels)
    centred = (rewards - rewards.mean()) / max(rewards.std(), 1e-300)
    if len(labels) < 2 or len(rewards) < _FEWEST_ROWS or not 0 < (centred**4).mean() < _RARE_KURTOSIS:
        return
    # With few rows a sharp reward is hard to fit too. Only a slow one, such as a position, is then surely hidden.
    change = np.concatenate([np.diff(label) for label in labels]) / rewards.std()
    slow = change.size and (change**2).mean() < _SLOW_CHANGE
    if len(rewards) < _AMPLE_ROWS and not slow:
        return
    every, folds, rows = len(rewards) // _MOST_ROWS + 1, min(_FOLDS, len(labels)), []
    for number, (episode, label) in enumerate(zip(episodes, labels, strict=True)):
        if episode.spaces.images:
            return
        seen = episode.flat_observations
        columns = [seen[:-1], episode.unit_actions, seen[1:], (label - rewards.mean()) / rewards.std()]
        rows.append(np.column_stack([*columns, np.full(len(label), number % folds)])[number % every :: every])
    table = torch.as_tensor(np.concatenate(rows), dtype=torch.float32)
    error = _cross_validated_error(table[:, :-2], table[:, -2], table[:, -1].long(), folds)
    if error > (_HOPELESS_IF_SLOW if slow else _HOPELESS_ERROR):
        raise UserError(
            f"The reward {name!r} does not follow from what the agent observes: predicted from observations and "
            f"actions, its error on other episodes is {error:.2f} times its standard deviation. A policy could not "
            "steer by it. Reward something that is observed, such as a velocity in place of a position, or explore "
            "with observations that include what it reads."
        )


def _cross_validated_error(inputs: torch.Tensor, target: torch.Tensor, fold: torch.Tensor, folds: int) -> float:
    trains = (fold != torch.arange(folds)[:, None]).float()
    constant = trains @ target / trains.sum(1)
    if (trains * (target - constant[:, None]).square()).sum(1).div(trains.sum(1)).min() < 0.01:
        return 0  # it varied in one fold alone, so it is rare
    inputs = torch.asinh((inputs - inputs.mean(0)) / (inputs.std(0) + 1e-8))
    with torch.random.fork_rng(devices=[]):
        network = MLP(inputs.shape[1], _UNITS, 2, 1, folds, output_gain=0)
        optimiser = Soap(network.parameters(), 5e-3, clip=1)
        for rows in torch.multinomial(trains, _UPDATES * _BATCH, replacement=True).split(_BATCH, 1):
            optimiser.minimise((network(inputs[rows]).squeeze(-1) - target[rows]).square().mean(1).sum())
    with torch.no_grad():
        predicted = network(inputs, shared=True).squeeze(-1).gather(0, fold[None])[0]
    return float((predicted - target).square().mean().sqrt())
