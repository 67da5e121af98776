"""A reward's values on the stored episodes, or on a sample of them."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.parallel import relabel_parts
from tasks.rewards.relabel import Labeller
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore

Labels = dict[int, np.ndarray]
"""Each episode's rewards, [T, M], by its number and in that order."""
_TRIAL_EPISODES, _TRIAL_ACTIONS = 3, 500
_ENOUGH_ACTIONS, _ENOUGH_EPISODES = 200, 5
"""How often a sample must have met a reward, in the upper half of its range, to stand for the whole run."""
_GOLDEN = (5**0.5 - 1) / 2


def label_episodes(
    context: RunContext,
    store: EpisodeStore,
    rewards: Sequence[Reward],
    config: Config,
    at: int | None = None,
    share: float = 1,
) -> Labels:
    """With a `share` below 1, a sample is labelled. It is doubled while it has barely met one of the rewards."""
    simulated, reads = context.simulated(list(rewards)), {reward.reads for reward in rewards}
    without = ["snapshots"] * (not simulated) + ["frames", "step_observations"] * ("transition" not in reads)
    read, labels = partial(store.numbered, until=at, without=without), Labels()
    # Spread evenly, but with no stride that could keep to one of the run's environments.
    ranks, taken = np.arange(store.size) * _GOLDEN % 1, 0.0
    with closing(Labeller(rewards, simulated)) as label:
        if any(reward.is_own for reward in rewards):
            _check_stateless(label, store, at)
        while taken < 1 and not (labels and _met_often(list(labels.values()))):
            numbers = np.flatnonzero((taken <= ranks) & (ranks < share)).tolist()
            found = relabel_parts(label, read, store.by_file(numbers), config.compute.processes(reserved=1))
            labels |= dict(track(found, "Relabelling", len(numbers)))
            taken, share = share, 2 * share
    return dict(sorted(labels.items()))


def _met_often(labels: list[np.ndarray]) -> bool:
    values = np.concatenate(labels)
    middle = (values.min(0) + values.max(0)) / 2
    counts = np.array([(each > middle).sum(0) for each in labels])
    return bool(counts.sum(0).min() >= _ENOUGH_ACTIONS and (counts > 0).sum(0).min() >= _ENOUGH_EPISODES)


def _check_stateless(label: Labeller, store: EpisodeStore, at: int | None) -> None:
    """The starts of a few episodes are labelled twice, in opposite orders."""
    first = islice(store.read(at), _TRIAL_EPISODES)
    trials = [episode.until(episode.clock[:_TRIAL_ACTIONS][-1]) for episode in first]
    once, again = [label(each) for each in trials], [label(each) for each in trials[::-1]][::-1]
    for column, reward in enumerate(label.rewards):
        if not all(np.array_equal(a[:, column], b[:, column]) for a, b in zip(once, again, strict=True)):
            raise UserError(
                f"The reward {reward.name!r} gave two values for one transition, so it keeps state between calls or "
                "draws random numbers. It must follow from its arguments alone. To pay for a change, use a velocity, "
                "or compare observation with next_observation."
            )
