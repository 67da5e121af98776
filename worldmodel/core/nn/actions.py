"""Flat actions as tensors: amounts in [-1, 1], and choices one-hot."""

import math

import torch
from torch import Tensor, nn

from tasks.spaces.actions import Actions


class ActionLayout(nn.Module):
    """Takes actions [..., A] apart into amounts [..., C] and choices [..., G, options], padded to the widest."""

    continuous_indices: Tensor
    class_indices: Tensor
    padding: Tensor
    order: Tensor
    is_discrete: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        choices, width = actions.discrete_parts, max(map(len, actions.discrete_parts), default=1)
        options = [place for choice in choices for place in [*choice, *[-1] * (width - len(choice))]]
        continuous = sorted(set(range(actions.size)) - set(options))
        self.size, self.continuous, self.discrete_parts = actions.size, len(continuous), len(choices)
        self.max_entropy = sum(math.log(len(choice)) for choice in choices)
        """Of all the choices together."""
        positions = {place: position for position, place in enumerate(continuous + options)}
        indices = torch.tensor(options, dtype=torch.long).view(len(choices), width)
        order = torch.tensor([positions[place] for place in range(actions.size)])
        buffers = {"continuous_indices": torch.tensor(continuous, dtype=torch.long), "class_indices": indices}
        for name, buffer in (
            buffers | {"padding": indices < 0, "order": order, "is_discrete": order >= len(continuous)}
        ).items():
            self.register_buffer(name, buffer, persistent=False)

    def continuous_of(self, values: Tensor) -> Tensor:
        return values[..., self.continuous_indices] if self.discrete_parts else values

    def classes_of(self, values: Tensor) -> Tensor:
        return values[..., self.class_indices].masked_fill(self.padding, -1e9)

    def join(self, continuous: Tensor, scores: Tensor) -> Tensor:
        """The action with these amounts, and in each choice the option of the highest score."""
        chosen = torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1)
        return torch.cat([continuous, chosen.flatten(-2)], -1)[..., self.order]

    def nearest(self, values: Tensor) -> Tensor:
        """The valid action that is nearest to any values [..., A]."""
        continuous = self.continuous_of(values).clamp(-1, 1)
        return self.join(continuous, self.classes_of(values)) if self.discrete_parts else continuous

    def uniform(self, count: int) -> Tensor:
        return self.nearest(torch.rand(count, self.size, device=self.order.device) * 2 - 1)

    def chance(self, share: Tensor) -> Tensor:
        """A mask [N, A] that holds each amount, and each whole choice, with the chance `share` [N, 1]."""
        draws = torch.rand(len(share), self.size, device=share.device)
        if self.discrete_parts:
            shared = self.classes_of(draws)[..., :1].expand(-1, -1, self.padding.shape[1])
            draws = torch.cat([self.continuous_of(draws), shared.flatten(-2)], -1)[..., self.order]
        return draws < share
