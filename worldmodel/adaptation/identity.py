"""Which stored policy belongs to a reward. A function's text cannot tell, so it is known by its values."""

import json
import math
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from typing import Any

import numpy as np

from tasks.envs.registry import EnvFactory
from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.goals import Goals
from tasks.rewards.relabel import Labeller
from worldmodel.adaptation.labels import Labels, label_episodes
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore

_STEPS, _MOST_EPISODES, _PROJECTIONS, _PROBED_GOALS = 10_000, 100, 4, 8
"""About how much of a run a fingerprint reads, and how many numbers it keeps of that."""


def fingerprint(
    context: RunContext, reward: Reward, labels: Labels, steps: int, goals: Goals | None
) -> dict[str, Any] | None:
    """Of a user's own reward, whose `labels` are [T] for each episode at `steps`: its values on some, condensed.

    The episodes are spread over the run, and include those that paid most and least, where a rare reward shows.
    """
    if not reward.is_own:
        return None
    saved = context.folder.progress()
    stored = [number for number in labels if number < saved.episodes] or list(labels)[:1]
    count = min(math.ceil(_STEPS * max(saved.episodes, 1) / max(saved.steps, 1)), _MOST_EPISODES)
    spread = np.linspace(0, len(stored) - 1, count, dtype=int)
    extremes = [np.argmax([(sign * labels[number]).max() for number in stored]) for sign in (1, -1)]
    episodes = sorted({stored[place] for place in (*spread, *extremes)})
    probes = goals.draw(np.random.default_rng(0), _PROBED_GOALS).tolist() if goals else None
    if (
        not goals and steps == saved.steps and episodes[-1] < saved.episodes
    ):  # otherwise the labels may be of their starts alone
        values = np.concatenate([labels[number] for number in episodes])
    else:
        values = _values(context, reward, context.simulated([reward]), episodes, probes)
    tolerance = 1e-6 * values.std() + 1e-12 * np.abs(values).max()  # another processor may round otherwise
    found = {"episodes": episodes, "values": _condensed(values).tolist(), "tolerance": float(tolerance)}
    return found | ({"goals": probes} if probes else {})


class RewardMatcher:
    """Tells whether a policy was adapted to this very reward, as it is now."""

    def __init__(self, context: RunContext, reward: Reward) -> None:
        self._context, self._reward = context, reward
        reads_physics = reward.is_own and reward.reads_simulator
        environment, other = context.evaluation_env(reward) if reads_physics else (None, None)
        self._in_another_env = bool(other)
        self._values = cache(lambda where: _values(context, reward, environment, *json.loads(where)))

    def __call__(self, folder: AdaptationFolder) -> bool:
        record, reward = folder.record, self._reward
        same_text = (record["function"], record["source"]) == (reward.own_name, reward.source)
        if record["reads"] != reward.reads or not reward.is_own:
            return same_text
        if reward.needs_goal and not record["goals"]:
            return False
        if not (stored := record["fingerprint"]):
            return same_text and (self._in_another_env or self._gives_its_forecast(folder))
        difference = _condensed(self._values(json.dumps([stored["episodes"], stored.get("goals")]))) - stored["values"]
        if np.abs(difference).max() <= stored["tolerance"]:
            return True
        # Another robot's physics can give other values for the same states, so there only the text is left to go by.
        return self._in_another_env and same_text and self._has_only_one_meaning(record)

    def _has_only_one_meaning(self, record: dict[str, Any]) -> bool:
        records = [each.record for each in AdaptationFolder.all_in(self._context.folder)]
        alike = [each for each in records if each["source"] == record["source"] and data_of(each) == data_of(record)]
        return all(each["fingerprint"] == record["fingerprint"] for each in alike)

    def _gives_its_forecast(self, folder: AdaptationFolder) -> bool:
        """A policy of format 1 has no fingerprint, but its forecast holds the best return among the episodes."""
        context, record = self._context, folder.record
        labels = label_episodes(context, context.folder.episodes(), [self._reward], context.config, record["steps"])
        shots = label_episodes(
            context, EpisodeStore(folder.shots, context.folder.spaces), [self._reward], context.config
        )
        best = max(each.sum() for each in (*labels.values(), *shots.values()))
        return math.isclose(best, record["forecast"]["best_explored_return"], rel_tol=1e-6, abs_tol=1e-12)


def built_in_reward(context: RunContext, folder: AdaptationFolder) -> Reward | None:
    """A policy's reward, if it can be had by its bare name. That is looked up, and never imported."""
    with suppress(UserError):
        if (reward := context.reward(folder.record["function"].replace(":", ""))).source == folder.record["source"]:
            return reward
    return None


def data_of(record: dict[str, Any]) -> tuple[int, int | None]:
    """Which episodes a policy was adapted from. Fingerprints can be compared only where these are the same."""
    return record["steps"], record["settings"].get("adapt.sample")


def choose(context: RunContext, reward: Reward | str, shots: int, steps: int | None) -> AdaptationFolder:
    """Of the policies for this reward, or for this bare name, the newest with the most exploration."""
    stored, name = AdaptationFolder.all_in(context.folder), reward if isinstance(reward, str) else reward.name
    fits = RewardMatcher(context, reward) if isinstance(reward, Reward) else lambda each: each.record["reward"] == name
    named = [each for each in reversed(stored) if name in (each.record["reward"], each.record["function"])]
    for folder in sorted(named, key=lambda each: -each.record["steps"]):
        if folder.record["shots"] == shots and steps in (None, folder.record["steps"]) and fits(folder):
            return folder
    have = sorted({"{reward} ({shots} shots, {steps} steps)".format(**each.record) for each in stored})
    raise UserError(
        f"No policy fits {name!r} as it is now, with {shots} shots{f' at {steps} steps' if steps else ''}. "
        f"Adapt to it first. Stored: {', '.join(have) or 'none'}."
    )


def _values(
    context: RunContext,
    reward: Reward,
    environment: EnvFactory | None,
    episodes: Iterable[int],
    goals: list[Any] | None,
) -> np.ndarray:
    """An episode's actions take the `goals` in turn."""
    with closing(Labeller([reward], environment)) as label:
        values = [
            label(episode, np.resize(goals, (len(episode), len(goals[0]))) if goals else None)[:, 0]
            for _, episode in context.folder.episodes().numbered(episodes)
        ]
    return np.concatenate(values)


def _condensed(values: np.ndarray) -> np.ndarray:
    """Sums with fixed, irregular weights, so that a change in any value moves them."""
    weights = np.cos(np.outer(np.arange(_PROJECTIONS), np.arange(len(values), dtype=float) ** 1.5))
    return np.asarray(weights @ values / len(values) ** 0.75)
