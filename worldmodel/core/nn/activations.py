"""The nonlinearities of hidden layers.

They are torch's, except in code that is compiled for a CPU, unless float32 was asked for. There each exponential would
be a call to a library, and together those cost as much as a third of the products. So tanh is a ratio of polynomials,
which is within 1e-4 of it: a twentieth of bfloat16's rounding of 1. The derivatives are written in terms of tanh.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from worldmodel.core.nn import compute

_SATURATED = 4.97
"""Where the ratio reaches 1."""
_EPSILON, _LARGEST = 1e-5, 1e18


def tanh(x: Tensor) -> Tensor:
    return _apply(_Tanh, x) if compute.approximates(x) else torch.tanh(x)


def sigmoid(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * tanh(0.5 * x) if compute.approximates(x) else torch.sigmoid(x)


def silu(x: Tensor) -> Tensor:
    return _apply(_Silu, x) if compute.approximates(x) else functional.silu(x)


def asinh(x: Tensor) -> Tensor:
    """For inputs, such as pixels, which take no gradient."""
    if not compute.approximates(x):
        return torch.asinh(x)
    size = x.abs().clamp(max=_LARGEST)
    return (size + (size * size + 1).sqrt()).log() * x.sign()


def layer_norm(x: Tensor) -> Tensor:
    """Over the last axis, with no gain or bias."""
    return _apply(_LayerNorm, x) if compute.approximates(x) else functional.layer_norm(x, x.shape[-1:], eps=_EPSILON)


def _apply(function: Any, x: Tensor) -> Tensor:
    y: Tensor = function.apply(x)
    return y


def _ratio(x: Tensor) -> Tensor:
    """Lambert's continued fraction x / (1 + x² / (3 + x² / (5 + …))), as far as 13."""
    x = x.clamp(-_SATURATED, _SATURATED)
    s = x * x
    return x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + 28 * s)))


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(y := _ratio(x))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        y: Tensor = ctx.saved_tensors[0]
        return gradient * (1 - y * y)


class _Silu(torch.autograd.Function):
    """x σ(x) = u (1 + tanh u), where u = x / 2."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        u = 0.5 * x
        return u + u * _ratio(u)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        u: Tensor = 0.5 * ctx.saved_tensors[0]
        t = _ratio(u)
        return gradient * (0.5 + 0.5 * t) * (1 + u * (1 - t))


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        # The compiler keeps an exponential's result. It would take a root again for every 16 values of a row.
        scale = (-0.5 * ((centred * centred).mean(-1, keepdim=True) + _EPSILON).log()).exp()
        ctx.save_for_backward(y := centred * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        result: Tensor = scale * (
            gradient - gradient.mean(-1, keepdim=True) - y * (gradient * y).mean(-1, keepdim=True)
        )
        return result
