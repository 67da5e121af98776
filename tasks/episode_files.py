"""Episodes as a NumPy `.npz` archive of plain arrays. docs/runs.md describes it."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tasks.episodes import Episode, rows_of
from tasks.errors import UserError
from tasks.spaces.observations import Spaces

_SCENE = "scene/"
_FORMAT_1 = {"env_index": "stream"}
"""The names that arrays have in files of format 1."""
_SCALARS = ("terminated", "restored", "seed", "env_index", "began")


def to_bytes(episodes: Sequence[Episode]) -> bytes:
    """Their arrays end to end. They must share one scene."""
    arrays = {name: np.concatenate([getattr(each, name) for each in episodes]) for name in rows_of(0, 0)}
    arrays |= {name: np.array([getattr(each, name) for each in episodes]) for name in (*_SCALARS, "steps")}
    arrays |= {"lengths": np.array([len(each) for each in episodes])}
    arrays |= {_SCENE + name: value for name, value in episodes[0].scene.items()}
    buffer = io.BytesIO()
    # Snapshots are mostly zeros, which the fastest level packs as well as the slowest.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)
    return buffer.getvalue()


def read(source: Path | bytes, spaces: Spaces, without: Collection[str] = ()) -> list[Episode]:
    """The arrays named in `without` are not read, and have no columns."""
    with _opened(source) as file:
        scene = {name.removeprefix(_SCENE): file[name] for name in file if name.startswith(_SCENE)}
        columns: dict[str, list[Any]] = {
            name: file[name if name in file else _FORMAT_1[name]].tolist() for name in _SCALARS
        }
        for name, counts in rows_of(file["lengths"], file["steps"]).items():
            array = np.empty((counts.sum(), 0)) if name in without else file[name]
            columns[name] = np.split(array, counts.cumsum()[:-1])
    rows = zip(*columns.values(), strict=True)
    return [Episode(spaces, scene=scene, **dict(zip(columns, row, strict=True))) for row in rows]


def count(path: Path) -> int:
    with _opened(path) as file:
        return len(file["lengths"])


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Any]:
    try:
        with np.load(source if isinstance(source, Path) else io.BytesIO(source), allow_pickle=False) as file:
            yield file
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        name = f"The episode file {source}" if isinstance(source, Path) else "An episode in the checkpoint"
        raise UserError(f"{name} is missing or damaged: {error}") from error
