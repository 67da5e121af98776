"""A Q-learner's replay: the latest transitions, as the rows of one tensor."""

import zlib

import torch
from torch import Tensor, nn

_BUCKETS = 2**18


class TransitionBuffer(nn.Module):
    """Every row is as likely to be drawn as any other."""

    rows: Tensor
    count: Tensor

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(capacity, width))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def __len__(self) -> int:
        return min(int(self.count), len(self.rows))

    def add(self, row: Tensor) -> None:
        self.rows[int(self.count) % len(self.rows)] = row
        self.count.add_(1)

    def sample(self, batch: int) -> Tensor:
        return self.rows[torch.randint(len(self), (batch,))]


class BalancedBuffer(TransitionBuffer):
    """Every state and action is as likely to be drawn as any other, however often it was tried.

    A frontier that was reached once is then learned at once. Each one's outcomes keep their odds, so values are
    unbiased. A row's first `key_width` values are its state and action.
    """

    buckets: Tensor
    tries: Tensor

    def __init__(self, capacity: int, width: int, key_width: int) -> None:
        super().__init__(capacity, width)
        self._key_width = key_width
        self.register_buffer("buckets", torch.zeros(capacity, dtype=torch.int32))
        self.register_buffer("tries", torch.zeros(_BUCKETS))

    def add(self, row: Tensor) -> None:
        buckets, tries, index = self.buckets.numpy(), self.tries.numpy(), int(self.count) % len(self.rows)
        if len(self) == len(self.rows):
            tries[buckets[index]] -= 1
        buckets[index] = zlib.crc32(row[: self._key_width].numpy().tobytes()) % _BUCKETS
        tries[buckets[index]] += 1
        super().add(row)

    def sample(self, batch: int) -> Tensor:
        odds = self.tries.index_select(0, self.buckets[: len(self)]).reciprocal()
        return self.rows[torch.multinomial(odds, batch, replacement=True)]
