"""The processes that train one model together."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Item = TypeVar("Item")


@dataclass(frozen=True)
class DistributedContext:
    """One process among `world_size`. All of them must make the same calls in the same order."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the rank that writes."""
        return self.rank == 0

    def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.world_size == 1:
            return tensors
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.world_size
        distributed.all_reduce(joined)
        parts = joined.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def gather(self, item: Item) -> list[Item]:
        """Collect every rank's `item`, in the order of the ranks."""
        items: list[Any] = [item] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(items, item)
        return items
