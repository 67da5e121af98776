"""Plain Python data in a module's state, so that tables and archives are saved with the weights."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def bytes_as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def as_tensor(data: Any) -> Tensor:
    """Encode anything that JSON can hold as a tensor of bytes."""
    return bytes_as_tensor(json.dumps(data).encode())


def from_tensor(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


class Table(nn.Module):
    """`rows` is a dict with whole numbers or text as keys, and JSON's values."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[Any, Any] = {}

    def get_extra_state(self) -> Tensor:
        return as_tensor(list(self.rows.items()))

    def set_extra_state(self, state: Tensor) -> None:
        self.rows.clear()
        self.rows.update(from_tensor(state))
