"""Multi-layer perceptrons, alone or as many independent members in one batched product."""

import torch
from einops import rearrange
from torch import Tensor, nn

from worldmodel.core.nn import compute
from worldmodel.core.nn.activations import layer_norm, silu


class Linear(nn.Module):
    """[..., in] to [..., out]; with several `members`, [M, ..., in] to [M, ..., out].

    Weights are [M, in, out] and biases [M, out] even for one member, so the optimiser has one case.
    A `precise` layer multiplies in float32 always. Every layer returns float32.
    """

    def __init__(self, inputs: int, outputs: int, members: int = 1, gain: float = 0.6, precise: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, outputs))
        self.precise = precise

    def forward(self, x: Tensor, shared: bool = False) -> Tensor:
        """With `shared`, x has no member axis: all members read it, in one wide product."""
        members, inputs, _ = self.weight.shape
        product = torch.matmul if self.precise else compute.fast_product
        if shared:
            y = product(x.reshape(-1, inputs), rearrange(self.weight, "m i o -> i (m o)")) + self.bias.flatten()
            return rearrange(y, "n (m o) -> m n o", m=members).unflatten(1, x.shape[:-1])  # type: ignore[no-any-return]
        if members == 1:
            y = product(x.reshape(-1, inputs), self.weight.squeeze(0)) + self.bias
        else:
            y = product(x.reshape(members, -1, inputs), self.weight) + self.bias.unsqueeze(1)
        return y.reshape(*x.shape[:-1], -1)


class MLP(nn.Module):
    """`layers` hidden layers (linear, layer norm, SiLU), then a linear output in float32.

    The norm has no gain of its own: the next layer's weights can play that part.
    """

    def __init__(
        self,
        inputs: int,
        units: int,
        layers: int,
        outputs: int,
        members: int = 1,
        output_gain: float = 0.6,
        normalise: bool = True,
    ) -> None:
        super().__init__()
        sizes = [inputs, *[units] * layers]
        gain = 0.6 if normalise else 1.0
        self.hidden = nn.ModuleList(Linear(size, units, members, gain, precise=False) for size in sizes[:-1])
        self.output = Linear(sizes[-1], outputs, members, output_gain)
        self.normalise = normalise

    def forward(self, x: Tensor, shared: bool = False) -> Tensor:
        for index, layer in enumerate(self.hidden):
            x = layer(x, shared and index == 0)
            x = silu(layer_norm(x) if self.normalise else x)
        output: Tensor = self.output(x)
        return output


def with_context(latent: Tensor, context: Tensor | None) -> Tensor:
    """States [..., F], each followed by its context, such as a goal. `context` [..., G] is broadcast to them."""
    return latent if context is None else torch.cat([latent, context.expand(*latent.shape[:-1], -1)], -1)
