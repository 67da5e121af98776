"""Send an object to another process, so that both see the same memory in each of its tensors."""

import io
import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import UntypedStorage

_ALIGNMENT = 64
POSSIBLE = hasattr(UntypedStorage, "_swap_data_ptr_")
"""Whether this torch can move a tensor's memory together with all of its views."""


def share(objects: list[Any], path: Path) -> list[bytes | None]:
    """Move the objects' tensors into a new file that is mapped at `path`, and pickle the rest of each for `attach`.

    An object that cannot be shared gives None.
    torch's own sharing holds a descriptor open for each tensor, in a folder that containers keep small.
    """
    places: dict[int, tuple[UntypedStorage, int]] = {}
    size = _ALIGNMENT

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, found: Any) -> Any:
            nonlocal size
            if not isinstance(found, torch.TypedStorage | UntypedStorage):
                return None
            storage: Any = getattr(found, "_untyped_storage", found)
            if storage._cdata not in places:
                places[storage._cdata] = storage, size
                size += storage.nbytes() + -storage.nbytes() % _ALIGNMENT
            return places[storage._cdata][1], storage.nbytes(), getattr(found, "dtype", torch.uint8)

    def pickled(each: Any) -> bytes | None:
        try:
            Pickler(file := io.BytesIO()).dump(each)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            return None
        return file.getvalue()

    pickles = [pickled(each) for each in objects]
    try:
        path.write_bytes(bytes(size))  # a full disk must show now: later it would be a bus error
        whole = _mapped(path)
    except (OSError, RuntimeError):
        return [None] * len(objects)
    for storage, start in places.values():
        if storage.nbytes():
            storage._swap_data_ptr_(whole[start : start + storage.nbytes()].copy_(storage))  # type: ignore[attr-defined]
    return pickles


def attach(pickled: bytes, path: Path) -> Any:
    whole = _mapped(path)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> torch.TypedStorage:
            start, size, dtype = place
            return torch.TypedStorage(wrap_storage=whole[start : start + size], dtype=dtype, _internal=True)

    return Unpickler(io.BytesIO(pickled)).load()


def _mapped(path: Path) -> UntypedStorage:
    whole: UntypedStorage = UntypedStorage.from_file(str(path), True, path.stat().st_size)  # type: ignore[assignment]
    return whole
