"""How far to trust an adaptation, judged with no environment step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.world_model import WorldModel

ROLLOUTS = 32
_LONGEST_ROLLOUT = 1000
_FEW_ACTIONS = 50


@dataclass(frozen=True)
class Forecast:
    """How far to trust a policy, judged with no environment step."""

    expected_return: float | None
    """The policy's mean return over whole imagined episodes. None if no policy was trained."""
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


@torch.no_grad()
def forecast(
    model: WorldModel,
    task: TaskPolicy,
    dataset: LatentDataset,
    starts: Tensor,
    actions: int,
    reward_error: float | None,
) -> Forecast:
    """For one reward: `task` and `dataset` have one member. `starts` [N, F] are the task's own.

    Episodes last for `actions`, unless they terminate.
    """
    rewards = dataset.rewards[0]
    low, high, std = rewards.min().item(), rewards.max().item(), rewards.std(correction=0).item()
    rewarded = int((rewards > (low + high) / 2).sum())
    returns = dataset.episode.bincount(rewards)
    terminates = bool(dataset.terminal.any())
    expected = spread = None
    if task.settings.updates:
        expected, spread = _imagine_episodes(model, task, starts, actions, (low, high), terminates)
    return Forecast(
        expected_return=expected,
        best_explored_return=returns.max().item(),
        rewarded_actions=rewarded,
        rewarded_share=rewarded / len(rewards),
        reward_error=reward_error / std if reward_error is not None and high > low else None,
        disagreement=spread / dataset.spread if spread is not None else None,
        warning=_warning(low, high, rewarded, terminates and low != task.reward.offset.item()),
    )


def _imagine_episodes(
    model: WorldModel, task: TaskPolicy, latent: Tensor, length: int, seen: tuple[float, float], terminates: bool
) -> tuple[float, float]:
    """The mean return and mean disagreement. Past the longest rollout, its last reward is carried on."""
    alive, rewards, spreads, weights = latent.new_ones(len(latent)), [], [], []
    for _ in range(min(length, _LONGEST_ROLLOUT)):
        action = task.policy.act(latent, latent, explore=False)[0]
        spreads.append((alive * model.disagreement(latent, action)).mean())
        latent = model.dynamics.imagine_step(
            latent, action, torch.randn(len(latent), model.dynamics.noise_size, device=latent.device)
        )
        rewards.append((alive * task.reward.predict(latent.unsqueeze(0))[0].clamp(*seen)).mean())
        weights.append(alive.mean())
        if terminates:  # elsewhere the head's small doubts would add up over a long episode
            alive = alive * model.continues(latent)
    total = torch.stack(rewards).sum() + rewards[-1] * (length - len(rewards))
    return total.item(), (torch.stack(spreads).sum() / torch.stack(weights).sum()).item()


def _warning(low: float, high: float, rewarded: int, ending_counts: bool) -> str | None:
    advice = "Explore longer (the same command with a larger --steps), or give the reward a slope towards its goal"
    if low == high and not ending_counts:
        return f"Exploration never met this reward: it was {low:g} at every step. {advice}."
    if low < high and rewarded < _FEW_ACTIONS:
        return f"Exploration barely met this reward: {rewarded} actions earned it. {advice}, or add --shots."
    return None
