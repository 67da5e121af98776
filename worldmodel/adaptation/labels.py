"""A reward's values on the stored episodes."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller, relabel
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore

_WORTH_WORKERS = 40_000
"""Steps below which starting processes costs more than it saves."""
_TRIAL_EPISODES, _TRIAL_ACTIONS = 3, 500


def label_episodes(
    context: RunContext, store: EpisodeStore, rewards: Sequence[Reward], config: Config, at: int | None = None
) -> list[np.ndarray]:
    """Each stored episode's rewards, [T, M]."""
    simulated, reads = context.simulated(list(rewards)), {reward.reads for reward in rewards}
    if own := [reward for reward in rewards if reward.is_own]:
        _check_stateless(context, store, own, at)
    slow = context.folder.progress().steps >= _WORTH_WORKERS and reads != {"record"}
    without = ["snapshots"] * (not simulated) + ["frames"] * ("transition" not in reads)
    labels = relabel(store.read(at, without), rewards, simulated, config.compute.processes(reserved=0) * slow)
    return list(track(labels, "Relabelling", len(store)))


def _check_stateless(context: RunContext, store: EpisodeStore, rewards: list[Reward], at: int | None) -> None:
    """The starts of a few episodes are labelled twice, in opposite orders."""
    first = islice(store.read(at), _TRIAL_EPISODES)
    trials = [episode.until(episode.clock[:_TRIAL_ACTIONS][-1]) for episode in first]
    with closing(Labeller(rewards, context.simulated(rewards))) as label:
        once, again = [label(each) for each in trials], [label(each) for each in trials[::-1]][::-1]
    for column, reward in enumerate(rewards):
        if not all(np.array_equal(a[:, column], b[:, column]) for a, b in zip(once, again, strict=True)):
            raise UserError(
                f"The reward {reward.name!r} gave two values for one transition, so it keeps state between calls or "
                "draws random numbers. It must follow from its arguments alone. To pay for a change, use a velocity, "
                "or compare observation with next_observation."
            )
