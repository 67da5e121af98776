"""Flat actions as tensors: continuous values in [-1, 1], and each discrete part one-hot."""

import math

import torch
from torch import Tensor, nn

from tasks.spaces.actions import Actions

_NEVER = -1e9
"""The logit of a class that cannot be chosen."""


class ActionLayout(nn.Module):
    """Splits actions [..., A] into continuous values [..., C] and discrete parts [..., D, classes], padded alike.

    A `mask` [..., A] is False for each class that may not be chosen.
    """

    continuous_indices: Tensor
    class_indices: Tensor
    padding: Tensor
    order: Tensor
    is_discrete: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        parts = actions.discrete_parts
        width = max(map(len, parts), default=1)
        classes = [index for part in parts for index in [*part, *[-1] * (width - len(part))]]
        continuous = sorted(set(range(actions.size)) - set(classes))
        self.size, self.continuous, self.discrete_parts = actions.size, len(continuous), len(parts)
        self.max_entropy = sum(math.log(len(part)) for part in parts)
        """The largest entropy that the discrete parts can have together."""
        positions = {index: position for position, index in enumerate(continuous + classes)}
        indices = torch.tensor(classes, dtype=torch.long).view(len(parts), width)
        order = torch.tensor([positions[index] for index in range(actions.size)])
        buffers = {"continuous_indices": torch.tensor(continuous, dtype=torch.long), "class_indices": indices}
        buffers |= {"padding": indices < 0, "order": order, "is_discrete": order >= len(continuous)}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def continuous_of(self, values: Tensor) -> Tensor:
        return values[..., self.continuous_indices] if self.discrete_parts else values

    def classes_of(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        barred = self.padding if mask is None else self.padding | ~mask[..., self.class_indices]
        return values[..., self.class_indices].masked_fill(barred, _NEVER)

    def join(self, continuous: Tensor, scores: Tensor) -> Tensor:
        """The action with these continuous values, and in each discrete part the class of the highest score."""
        chosen = torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1)
        return torch.cat([continuous, chosen.flatten(-2)], -1)[..., self.order]

    def nearest(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The valid action that is nearest to any values [..., A]."""
        continuous = self.continuous_of(values).clamp(-1, 1)
        return self.join(continuous, self.classes_of(values, mask)) if self.discrete_parts else continuous

    def uniform(self, count: int, mask: Tensor | None = None) -> Tensor:
        return self.nearest(torch.rand(count, self.size, device=self.order.device) * 2 - 1, mask)

    def random_subset(self, probability: Tensor) -> Tensor:
        """[N, A], true for each continuous value, and each whole discrete part, with `probability` [N, 1]."""
        draws = torch.rand(len(probability), self.size, device=probability.device)
        if self.discrete_parts:
            shared = self.classes_of(draws)[..., :1].expand(-1, -1, self.padding.shape[1])
            draws = torch.cat([self.continuous_of(draws), shared.flatten(-2)], -1)[..., self.order]
        return draws < probability
