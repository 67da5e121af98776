"""A task reward that real transitions correct, so that a policy gains nothing from the model's mistakes."""

from collections.abc import Callable

import torch
from torch import Tensor

from planners.objectives.base import Transitions
from planners.reward_head import RewardHead
from planners.reward_streams import TaskReward
from worldmodel.core.nn.copies import frozen_view
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.nn.soap import Soap
from worldmodel.core.world_model import WorldModel

_LEARNING_RATE = 2e-3
_GAIN = 2
"""About the size of the gaps, so that the network's own outputs are of unit scale."""


def value_gap(
    reward: Tensor, value: Tensor, imagined_reward: Tensor, imagined_value: Tensor, discount: float
) -> Tensor:
    """b = (r − r̂) + γ/(1 − γ) · (v − v̂): how much more a real step was worth than the model's step from there.

    Values are scaled by 1 − γ, and are 0 after termination.
    """
    return reward - imagined_reward + discount / (1 - discount) * (value - imagined_value)


class CorrectedReward(TaskReward):
    """The head's reward plus b(s, a), the expected `value_gap` of that state and action.

    With an exact b, an imagined step has the real one's expected value, however wrong the model is. Where the model
    is right, b is 0 and this is plain imagination. It is operator-splitting value iteration (Rakhsha et al. 2022),
    with a network for b.
    """

    def __init__(
        self, model: WorldModel, head: RewardHead, units: int, members: int = 1, context_size: int = 0
    ) -> None:
        super().__init__(head)
        self._imagine = model.dynamics.imagine_step
        self._continues, self._noise_size = model.continues, model.dynamics.noise_size
        inputs = model.latent_size + model.action_size + context_size
        self.gap = MLP(inputs, units, 2, 1, members, output_gain=0).to(model.device)
        self._frozen = frozen_view(self.gap).forward
        self.optimiser = Soap(self.gap.parameters(), _LEARNING_RATE, clip=1)

    def score(self, imagined: Transitions, context: Tensor | None = None) -> Tensor:
        inputs = with_context(torch.cat([imagined.state, imagined.action], -1), context)
        return super().score(imagined, context) + _GAIN * self._frozen(inputs).squeeze(-1)

    def fit(
        self, real: Transitions, reward: Tensor, terminal: Tensor, value: Callable[[Tensor], Tensor], discount: float
    ) -> Tensor:
        """One step on real transitions [M, N, ...], with rewards in the user's units. Returns each member's loss.

        Their states must be sampled as imagined ones are: what is learned on the modes does not carry over.
        """
        with torch.no_grad():
            noise = torch.randn(*reward.shape, self._noise_size, device=reward.device)
            imagined = self._imagine(real.state, real.action, noise)
            target = value_gap(
                self.head.normalised(reward),
                (1 - terminal) * value(real.next_state),
                self.head.forward(imagined),
                self._continues(imagined) * value(imagined),
                discount,
            )
        error: Tensor = _GAIN * self.gap(torch.cat([real.state, real.action], -1)).squeeze(-1) - target
        loss = (error / _GAIN).square().mean(1)
        self.optimiser.minimise(loss.sum())
        return loss.detach()
