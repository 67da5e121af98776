"""Flat actions as tensors: amounts in [-1, 1], and choices one-hot."""

import math

import torch
from torch import Tensor, nn

from tasks.actions import Actions


class ActionLayout(nn.Module):
    """Takes actions [..., A] apart into amounts [..., C] and choices [..., G, options], padded to the widest."""

    amount_places: Tensor
    option_places: Tensor
    padding: Tensor
    order: Tensor
    is_choice: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        choices, width = actions.choices, max(map(len, actions.choices), default=1)
        options = [place for choice in choices for place in [*choice, *[-1] * (width - len(choice))]]
        amounts = sorted(set(range(actions.size)) - set(options))
        self.size, self.amounts, self.choices = actions.size, len(amounts), len(choices)
        self.most_entropy = sum(math.log(len(choice)) for choice in choices)
        """Of all the choices together."""
        positions = {place: position for position, place in enumerate(amounts + options)}
        places = torch.tensor(options, dtype=torch.long).view(len(choices), width)
        order = torch.tensor([positions[place] for place in range(actions.size)])
        buffers = {"amount_places": torch.tensor(amounts, dtype=torch.long), "option_places": places}
        for name, buffer in (
            buffers | {"padding": places < 0, "order": order, "is_choice": order >= len(amounts)}
        ).items():
            self.register_buffer(name, buffer, persistent=False)

    def amounts_of(self, values: Tensor) -> Tensor:
        return values[..., self.amount_places] if self.choices else values

    def options_of(self, values: Tensor) -> Tensor:
        return values[..., self.option_places].masked_fill(self.padding, -1e9)

    def join(self, amounts: Tensor, scores: Tensor) -> Tensor:
        """The action with these amounts, and in each choice the option of the highest score."""
        chosen = torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1)
        return torch.cat([amounts, chosen.flatten(-2)], -1)[..., self.order]

    def nearest(self, values: Tensor) -> Tensor:
        """The valid action that is nearest to any values [..., A]."""
        amounts = self.amounts_of(values).clamp(-1, 1)
        return self.join(amounts, self.options_of(values)) if self.choices else amounts

    def uniform(self, count: int) -> Tensor:
        return self.nearest(torch.rand(count, self.size, device=self.order.device) * 2 - 1)

    def chance(self, share: Tensor) -> Tensor:
        """A mask [N, A] that holds each amount, and each whole choice, with the chance `share` [N, 1]."""
        draws = torch.rand(len(share), self.size, device=share.device)
        if self.choices:
            shared = self.options_of(draws)[..., :1].expand(-1, -1, self.padding.shape[1])
            draws = torch.cat([self.amounts_of(draws), shared.flatten(-2)], -1)[..., self.order]
        return draws < share
