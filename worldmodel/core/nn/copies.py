"""Copies of a network that take no gradient."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def frozen_view(network: Network) -> Network:
    """The same weights in the same memory. Gradients pass through it and are not computed for it.

    Make it once the network is on its device.
    """
    shared: dict[int, Any] = {id(buffer): buffer for buffer in network.buffers()}
    shared |= {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in network.parameters()}
    return copy.deepcopy(network, shared)


def target_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def ema_update(slow: nn.Module, fast: nn.Module, rate: float) -> None:
    """slow ← slow + rate · (fast − slow), for weights and buffers."""
    torch._foreach_lerp_(_tensors(slow), _tensors(fast), rate)


@torch.no_grad()
def hard_update(target: nn.Module, network: nn.Module) -> None:
    torch._foreach_copy_(_tensors(target), _tensors(network))


def _tensors(network: nn.Module) -> list[Tensor]:
    # This runs in every update, and torch's own walks are slow because they build each part's name.
    parts, seen = [network], set()
    for part in parts:
        for child in part._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    found = (each for part in parts for each in (*part._parameters.values(), *part._buffers.values()))
    return [each for each in found if each is not None and each.is_floating_point()]
