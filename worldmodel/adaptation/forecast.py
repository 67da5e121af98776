"""How far to trust an adaptation, judged with no environment step."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.adaptation.trust import Trust, real_misses
from worldmodel.core.world_model import WorldModel

ROLLOUTS = 32
_LONGEST_ROLLOUT = 1000
_FEW_ACTIONS = 50
_LEAST_DOUBT, _MOST_DOUBT = 0.2, 0.4
"""The interval's half-width, as a share of what the policy is expected to gain over the lowest reward."""
_FAR_BEYOND = 0.15
"""How far above the best explored episode a forecast gets a warning, as a share of the range of returns."""
_BEYOND_THE_DATA = (
    "The forecast lies far above any explored episode, and the model is not precise, so it may be much too high. "
    "Evaluate the policy before you rely on it."
)
_UNFAMILIAR = 2.0
"""Above this `disagreement` a forecast gets a warning, and its interval widens in proportion."""
_OUTSIDE_THE_DATA = (
    "In imagination the policy goes where the ensemble disagrees {:.1f} times as much as on explored data, so it may "
    "rely on the model's errors, and the forecast may be much too high. Evaluate the policy, or explore longer."
)


@dataclass(frozen=True)
class Forecast:
    """How far to trust a policy, judged with no environment step."""

    expected_return: float | None
    """The actor's expected return, from whole imagined episodes. None if no policy was trained."""
    best_explored_return: float
    """The best return that an explored episode earned."""
    rewarded_actions: int
    """Explored actions whose reward lies in the upper half of the range seen."""
    rewarded_share: float
    """Their share of all explored actions."""
    reward_error: float | None
    """The reward head's root-mean-square error on held-out episodes, over the reward's standard deviation."""
    disagreement: float | None
    """The ensemble's spread along the imagined episodes, over its spread on explored data."""
    warning: str | None
    """Why the policy may be poor, if there is a known reason."""
    expected_low: float | None = None
    """The low end of an interval for the mean return. Policies of format 1 have none of these last four."""
    expected_high: float | None = None
    """Its high end."""
    values: str | None = None
    """Whether the critics learned from `imagined` or from `real` transitions."""
    rollout_error: float | None = None
    """The share of the observations' variance that the model loses over 8 explored actions."""


@torch.no_grad()
def forecast(
    model: WorldModel,
    task: TaskPolicy,
    dataset: LatentDataset,
    starts: Tensor,
    actions: int,
    reward_error: float | None,
    trust: Trust,
) -> Forecast:
    """For one reward: `task` and `dataset` have one member. `starts` [N, F] are the task's own.

    Episodes last for `actions`, unless they terminate.
    """
    rewards = dataset.goals.rewards if dataset.goals else dataset.rewards
    low, high, std = rewards.min().item(), rewards.max().item(), rewards.std(correction=0).item()
    rewarded = int((rewards > (low + high) / 2).sum())
    best, terminates = dataset.episode.bincount(rewards[0]).max().item(), bool(dataset.terminal.any())
    warning = _warning(low, high, rewarded, terminates and low != task.reward.offset.item())
    if dataset.violated is not None and not dataset.violated.any():
        warning = warning or "Exploration never broke this constraint, so the policy has not learned where it lies."
    expected = least = most = spread = None
    if task.settings.updates:
        imagined = _imagine_episodes(model, task, dataset, starts, actions)
        # Real critics give a second opinion, which the model's drift does not enter. They know no ending's worth.
        second = imagined.valued if task.settings.values == "real" and not terminates else imagined.earned
        expected, spread = (imagined.earned + second) / 2, imagined.disagreement / dataset.spread
        floor, ceiling = imagined.bounds
        doubt = (_LEAST_DOUBT if trust.precise else _MOST_DOUBT) * max(spread / _UNFAMILIAR, 1)
        margin = abs(second - expected) + doubt * (expected - floor)
        least, most = max(expected - margin, floor), min(expected + margin, ceiling)
        if spread > _UNFAMILIAR:
            warning = warning or _OUTSIDE_THE_DATA.format(spread)
        if expected - best > _FAR_BEYOND * (ceiling - floor) and not trust.precise:
            warning = warning or _BEYOND_THE_DATA
    return Forecast(
        expected_return=expected,
        best_explored_return=best,
        rewarded_actions=rewarded,
        rewarded_share=rewarded / rewards.numel(),
        reward_error=reward_error / std if reward_error is not None and high > low else None,
        disagreement=spread,
        warning=warning,
        expected_low=least,
        expected_high=most,
        values=task.settings.values,
        rollout_error=trust.rollout_error,
    )


class _Imagined(NamedTuple):
    """Means over imagined episodes."""

    earned: float
    valued: float
    """The return with each reward replaced by the critics' value, which is the average of the rewards that follow."""
    bounds: list[float]
    """The returns with the lowest and with the highest rewards that were seen."""
    disagreement: float


def _imagine_episodes(
    model: WorldModel, task: TaskPolicy, dataset: LatentDataset, latent: Tensor, length: int
) -> _Imagined:
    """Past the longest rollout, its last step is carried on."""
    misses, terminates, head = real_misses(model, dataset), bool(dataset.terminal.any()), task.reward
    alive, steps = latent.new_ones(len(latent)), []
    context = task.context(dataset.goals.draw(len(latent)) if dataset.goals else None)
    for _ in range(min(length, _LONGEST_ROLLOUT)):
        before, action = latent, task.policy.act(latent, latent, False, context=context)[0]
        noise = misses[torch.randint(len(misses), (len(latent),), device=latent.device)]
        latent = model.dynamics.imagine_step(latent, action, noise)
        # Where nothing terminates, the head's small doubts would add up over a long episode.
        ending = 1 - model.continues(latent) if terminates else torch.zeros_like(alive)
        steps.append((before, action, alive, ending, latent))
        alive = alive * (1 - ending)
    before, actions, weights, ending, after = (torch.cat(each) for each in zip(*steps, strict=True))
    weights[-len(latent) :] *= 1 + length - len(steps)
    context = None if context is None else context.repeat(len(steps), 1)
    low, high = _range_of_rewards(dataset, ending)
    earned = head.predict(after[None], context, ending)
    valued = task.policy.value(before[None], context) * head.scale + head.offset
    measures = [earned.clamp(low, high), valued.clamp(low, high), low, high, model.disagreement(before, actions)[None]]
    totals = (torch.cat(measures).double() @ weights.double() / len(latent)).tolist()
    return _Imagined(totals[0], totals[1], totals[2:4], totals[4] * len(latent) / weights.sum().item())


def _range_of_rewards(dataset: LatentDataset, ending: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the most [1, N] that steps with these chances of terminating can earn, as far as was seen."""
    rewards, ends = dataset.goals.rewards if dataset.goals else dataset.rewards, dataset.terminal > 0
    going, last = (torch.stack((rewards[:, rows] if rows.any() else rewards).aminmax()) for rows in (~ends, ends))
    low, high = torch.lerp(going[:, None, None], last[:, None, None], ending.double())
    return low, high


def _warning(low: float, high: float, rewarded: int, ending_counts: bool) -> str | None:
    advice = "Explore longer (the same command with a larger --steps), or give the reward a slope towards its goal"
    if low == high and not ending_counts:
        return f"Exploration never met this reward: it was {low:g} at every step. {advice}."
    if low < high and rewarded < _FEW_ACTIONS:
        return f"Exploration barely met this reward: {rewarded} actions earned it. {advice}, or add --shots."
    return None
