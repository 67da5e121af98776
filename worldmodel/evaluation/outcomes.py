"""Judging evaluated episodes by the user's own functions: the reward, success, measures and a constraint."""

import dataclasses
import io
import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.rewards.base import Reward, RewardLike, own_function
from tasks.rewards.relabel import Labeller
from worldmodel.evaluation.returns import bootstrap_interval, wilson_interval


class Criteria(NamedTuple):
    reward: Reward
    success: Reward | None
    avoid: Reward | None
    measures: dict[str, Reward]

    @classmethod
    def of(
        cls, reward: Reward, success: RewardLike | None, avoid: Reward | None, measures: Mapping[str, RewardLike] | None
    ) -> "Criteria":
        if not isinstance(measures, Mapping | None):
            raise UserError(f'measures must give functions by name, as {{"distance": gap}}, not {measures!r}.')
        named = {
            str(name): dataclasses.replace(own_function(each, "measure"), name=str(name))
            for name, each in (measures or {}).items()
        }
        return cls(reward, None if success is None else own_function(success, "success"), avoid, named)

    def keeping_defaults(self) -> "Criteria":
        """For a policy with no goals: a function that has a default for its goal is given no other."""

        def kept(each: Reward) -> Reward:
            return each if each.needs_goal else dataclasses.replace(each, goal=None)

        success, avoid = (each and kept(each) for each in (self.success, self.avoid))
        return Criteria(kept(self.reward), success, avoid, {name: kept(each) for name, each in self.measures.items()})

    @property
    def functions(self) -> list[Reward]:
        return [each for each in (self.reward, self.success, self.avoid, *self.measures.values()) if each]


def judge(
    episodes: Sequence[Episode], goals: np.ndarray | None, criteria: Criteria, environment: EnvFactory
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The fields of an `Evaluation` that follow from them, and each episode's rewards [T].

    `goals` [episodes, G] are those that were chosen. Without them a goal environment's own count.
    """
    functions, values, last_goals = criteria.functions, [], []
    recorded = goals is None and criteria.reward.reads == "record"
    with closing(Labeller(functions[recorded:], environment)) as label:
        for number, episode in enumerate(episodes):
            own = episode.desired_goals if episode.spaces.goal else None
            of_actions = own if goals is None else goals[number : number + 1].repeat(len(episode), 0)
            paid = [[criteria.reward.checked(each) for each in episode.step_rewards]] if recorded else []
            values.append(np.column_stack([*paid, label.by_step(episode, of_actions)]))
            last_goals += [] if of_actions is None else [of_actions[-1].tolist()]
    columns = iter([[each[:, column] for each in values] for column in range(len(functions))])
    rewards = [episode.sum_by_action(each) for episode, each in zip(episodes, next(columns), strict=True)]
    returns = [float(each.sum()) for each in rewards]
    found = {"mean": statistics.mean(returns), "ci95": bootstrap_interval(returns), "returns": returns}
    found |= {"lengths": [each.steps for each in episodes], "goals": last_goals or None}
    found["terminated"] = statistics.fmean(each.terminated for each in episodes)
    if criteria.success:
        found |= _shares("success", "successes", [bool(each[-1] > 0) for each in next(columns)])
    if criteria.avoid:
        found |= _shares("violation", "violations", [bool((each > 0).any()) for each in next(columns)])
    found["measures"] = {name: [float(each[-1]) for each in next(columns)] for name in criteria.measures}
    return found, rewards


def _shares(name: str, plural: str, outcomes: list[bool]) -> dict[str, Any]:
    return {plural: outcomes, f"{name}_rate": statistics.fmean(outcomes), f"{name}_ci95": wilson_interval(outcomes)}


def as_arrays(episodes: Sequence[Episode], rewards: Sequence[np.ndarray]) -> bytes:
    """An .npz file with a row for each action. docs/runs.md describes it."""
    seen = [each.step_observations[np.r_[0, each.ends]].astype(np.float32) for each in episodes]
    spaces, buffer = episodes[0].spaces, io.BytesIO()
    np.savez_compressed(
        buffer,
        episode=np.repeat(np.arange(len(episodes)), [len(each) for each in episodes]),
        observation=np.concatenate([each[:-1] for each in seen]),
        action=np.array([spaces.actions.flat_own(action) for each in episodes for action in each.actions]),
        reward=np.concatenate(rewards),
        next_observation=np.concatenate([each[1:] for each in seen]),
    )
    return buffer.getvalue()
