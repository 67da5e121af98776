"""Finding the state that a function changes, so that it can be tried and undone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Journal(TorchDispatchMode):
    """While it is active, older memory that is changed in place is first copied to the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.changed: list[Tensor] = []
        """Each changed storage, as one flat tensor."""
        self.before: list[Tensor] = []
        self._known: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in _written(operation, args, kwargs):
            if (address := _address(tensor)) not in self._known:
                self._known.add(address)
                self.changed.append(whole := tensor.new_empty(0).set_(tensor.untyped_storage()))
                self.before.append(whole.to("cpu", copy=True))
        result = operation(*args, **kwargs)
        if not any(each.alias_info for each in operation._schema.returns):
            made = {_address(each) for each in tree_leaves(result) if isinstance(each, Tensor)}
            self._known |= made - {_address(each) for each in tree_leaves(args) if isinstance(each, Tensor)}
        return result

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in zip(self.changed, self.before, strict=True):
            tensor.copy_(before)


def _written(operation: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for place, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(given) if isinstance(each, Tensor))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
