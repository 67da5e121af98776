"""Acting through an arm's position servos, which answer any large jump of their targets with all of their force."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from planners.base import Planner, PlannerWrapper
from tasks.spaces.servos import Servo
from worldmodel.core.world_model import WorldModel

_WHOLE_RANGE, _STRONG = 2.0, 0.5


class ServoAim(nn.Module):
    """Turns an actor's values into targets that lie within reach of where the model sees each joint.

    Further off, a small change of target changes nothing, so an actor would get no gradient there.
    A servo that is strong enough to follow most jumps keeps the actor's value as its target.
    """

    position: Tensor
    scale: Tensor
    offset: Tensor
    reach: Tensor

    def __init__(self, model: WorldModel, servos: Sequence[Servo]) -> None:
        super().__init__()
        self._decode, size = model.decode, model.action_size  # a bound method, so that the weights stay the model's
        for name, otherwise in {"position": 0, "scale": 0.0, "offset": 0.0, "reach": 1.0}.items():
            self.register_buffer(name, _by_action(servos, name, size, otherwise), persistent=False)

    @classmethod
    def of(cls, model: WorldModel, least_reach: float) -> "ServoAim | None":
        weak = [each for each in model.spaces.servos if least_reach and each.reach < _STRONG]
        return cls(model, [each._replace(reach=max(each.reach, least_reach)) for each in weak]) if weak else None

    def forward(self, latent: Tensor, values: Tensor) -> Tensor:
        here = self.scale * self._decode(latent)[..., self.position] + self.offset
        # Clipping the target instead would leave an actor at a joint's limit with no gradient to come back by.
        return torch.lerp((here - self.reach).clamp(-1, 1), (here + self.reach).clamp(-1, 1), (values + 1) / 2)


class SlowServos(PlannerWrapper):
    """Each explored episode draws a speed limit for the targets, between `slowest` for each action and none at all.

    Without one, an arm only ever strikes things, and shows the model nothing of pushing them.
    The state is how far the targets are from the first pose's, and the limit, followed by the planner's own.
    """

    start: Tensor
    is_servo: Tensor

    def __init__(self, planner: Planner, servos: Sequence[Servo], slowest: float) -> None:
        super().__init__(planner, rows=2)
        self._slowest, size = slowest, self.action_size
        self.register_buffer("start", _by_action(servos, "start", size, 0.0), persistent=False)
        self.register_buffer("is_servo", _by_action(servos, "action", size, -1) >= 0, persistent=False)

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        moved, limit = state[:, 0], state[:, 1]
        action, own = self.planner.act(latent, state[:, 2:], explore, mask, context)
        if explore:
            # Squared, since all but the lowest limits look alike to a servo that is short of force.
            drawn = self._slowest * (_WHOLE_RANGE / self._slowest) ** torch.rand_like(limit[:, :1]).square()
            limit = torch.where(limit > 0, limit, drawn)
            wanted = (action - self.start - moved) * self.is_servo
            moved = moved + wanted * limit / wanted.abs().amax(1, keepdim=True).maximum(limit)
            action = torch.where(self.is_servo, self.start + moved, action)
        return action, torch.cat([torch.stack([moved, limit], 1), own], 1)


def _by_action(servos: Sequence[Servo], field: str, size: int, otherwise: float) -> Tensor:
    values = {each.action: getattr(each, field) for each in servos}
    return torch.tensor([values.get(index, otherwise) for index in range(size)])
