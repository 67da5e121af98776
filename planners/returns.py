"""Returns along imagined rollouts. Time is axis 1: [M, H, N]."""

import torch
from torch import Tensor


def lambda_returns(reward: Tensor, next_value: Tensor, discount: Tensor, td_lambda: float) -> Tensor:
    """G[t] = r[t] + d[t] · ((1 − λ) · v[t+1] + λ · G[t+1]), closed by G[H] = v[H].

    r[t] is for the step from state t to t + 1, and d[t] is γ times the chance that t + 1 is not terminal.
    """
    returns = [next_value[:, -1]]
    for t in reversed(range(reward.shape[1])):
        returns.append(reward[:, t] + discount[:, t] * torch.lerp(next_value[:, t], returns[-1], td_lambda))
    return torch.stack(returns[:0:-1], 1)


def survival(alive: Tensor, continues: Tensor) -> Tensor:
    """w[t] = alive · c[0] ⋯ c[t−1]: the chance that the episode is still going in state t. `alive` is [M, N]."""
    return torch.cat([alive.unsqueeze(1), continues[:, :-1]], 1).cumprod(1)
