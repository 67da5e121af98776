"""A reward's values on the stored episodes, or on a sample of them."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice

import numpy as np

from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.parallel import GoalsOf, relabel_parts
from tasks.rewards.relabel import Labeller
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore

Labels = dict[int, np.ndarray]
"""Each episode's rewards, [T, M], by its number and in that order."""
_TRIAL_EPISODES, _TRIAL_ACTIONS, _SAME_SHARE = 3, 500, 0.8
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
    goals: GoalsOf | None = None,
) -> Labels:
    """With a `share` below 1, a sample is labelled. Without goals, it is doubled while it has barely met a reward."""
    reads = {reward.reads for reward in rewards}
    recomputed = bool(goals and context.folder.spaces.goal and "record" in reads)
    without = ["snapshots"] * (not any(each.reads_simulator for each in rewards))
    without += ["frames", "step_observations"] * ("transition" not in reads and not recomputed)
    read, labels, taken = partial(store.numbered, until=at, without=without), Labels(), 0.0
    with closing(Labeller(rewards, context.environment() if recomputed else context.simulated(list(rewards)))) as label:
        if recomputed:
            _check_recomputed(label, store)
        if any(reward.is_own for reward in rewards):
            _check_stateless(label, store, at, goals)
        while taken < 1 and not (labels and (goals or _met_often(list(labels.values())))):
            numbers = sample_of(store.size, share, taken)
            found = relabel_parts(label, read, store.by_file(numbers), config.compute.processes(reserved=1), goals)
            labels |= dict(track(found, "Relabelling", len(numbers)))
            taken, share = share, 2 * share
    return dict(sorted(labels.items()))


def sample_of(episodes: int, share: float, taken: float = 0) -> list[int]:
    """Numbers that are spread evenly, but with no stride that could keep to one of the run's environments."""
    ranks = np.arange(episodes) * _GOLDEN % 1
    return list(np.flatnonzero((taken <= ranks) & (ranks < share)).tolist())


def _met_often(labels: list[np.ndarray]) -> bool:
    values = np.concatenate(labels)
    middle = (values.min(0) + values.max(0)) / 2
    counts = np.array([(each > middle).sum(0) for each in labels])
    return bool(counts.sum(0).min() >= _ENOUGH_ACTIONS and (counts > 0).sum(0).min() >= _ENOUGH_EPISODES)


def _check_recomputed(label: Labeller, store: EpisodeStore) -> None:
    """A goal may change after a step has been paid for, so a few steps may differ."""
    column = [reward.reads for reward in label.rewards].index("record")
    for episode in islice(store.read(), _TRIAL_EPISODES):
        again = label(episode, episode.desired_goals)[:, column]
        if np.isclose(again, episode.rewards, rtol=1e-4, atol=1e-4).mean() < _SAME_SHARE:
            raise UserError(
                "The environment's compute_reward, given no info, does not give the rewards that it paid, so they "
                "cannot be had for other goals. Write a reward of (observation, action, next_observation, goal)."
            )


def _check_stateless(label: Labeller, store: EpisodeStore, at: int | None, goals: GoalsOf | None) -> None:
    """The starts of a few episodes are labelled twice, in opposite orders."""
    first = islice(store.read(at), _TRIAL_EPISODES)
    trials = [episode.until(episode.clock[:_TRIAL_ACTIONS][-1]) for episode in first]
    given = [(each, goals(0, len(next(store.read(at))))[:1].repeat(len(each), 0) if goals else None) for each in trials]
    once, again = [label(*each) for each in given], [label(*each) for each in given[::-1]][::-1]
    for column, reward in enumerate(label.rewards):
        if not all(np.array_equal(a[:, column], b[:, column]) for a, b in zip(once, again, strict=True)):
            raise UserError(
                f"The {reward.role} {reward.name!r} gave two values for one transition, so it keeps state between "
                "calls or draws random numbers. It must follow from its arguments alone. To pay for a change, use a "
                "velocity, or compare observation with next_observation."
            )
