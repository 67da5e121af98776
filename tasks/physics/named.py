"""`physics.named` with a memory. dm_control looks each name up anew, which can take longer than the physics."""

import copy
import pickle
from typing import Any

import numpy as np

from tasks.physics.libraries import index

_MOST_KEYS = 256


class _Remembering(index.FieldIndexer):  # type: ignore[misc]
    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        # Lists and slices have no hash, and True would pass for 1. A pickle tells all keys apart.
        name, known = key if type(key) is str else pickle.dumps(key), self._axes.known
        if (found := known.get(name)) is None:
            found = self._convert_key(key)
            if len(known) < _MOST_KEYS:
                known[name] = np.array(found) if type(found) is list else copy.deepcopy(found)
        return self._field[found]


class _Axes(index.Axes):  # type: ignore[misc]
    """An indexer has no free slot, so its axes hold the keys that it has converted."""


def remember_names(physics: Any) -> None:
    """For a `Physics` that we made, never for a user's."""
    for indexer in (*physics.named.data._asdict().values(), *physics.named.model._asdict().values()):
        indexer._axes = _Axes(*indexer._axes)
        indexer._axes.known, indexer.__class__ = {}, _Remembering
