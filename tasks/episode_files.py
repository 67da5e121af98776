"""Episodes as a NumPy `.npz` archive of plain arrays. docs/runs.md describes it."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tasks.episodes import Episode, Patches, rows_of
from tasks.errors import UserError
from tasks.physics.scene import Scene
from tasks.spaces.observations import Spaces

_SCENE, _PATCHES, _MASKS = "scene/", "patches/", "action_masks"
_BEFORE_HEADER = 10
"""The bytes of a `.npy` file before its header, which is one line of text."""
_FORMAT_1 = {"env_index": "stream"}
"""The names that arrays have in files of format 1."""
_SCALARS = ("terminated", "restored", "seed", "env_index", "began")


def to_bytes(episodes: Sequence[Episode]) -> bytes:
    """Their arrays end to end."""
    arrays = {name: np.concatenate([getattr(each, name) for each in episodes]) for name in rows_of(0, 0)}
    arrays |= {name: np.array([getattr(each, name) for each in episodes]) for name in (*_SCALARS, "truncated", "steps")}
    arrays |= {"lengths": np.array([len(each) for each in episodes])}
    for number, episode in enumerate(episodes):
        folder = _SCENE if len(episodes) == 1 else f"{number}/{_SCENE}"
        arrays |= {folder + name: value for name, value in episode.scene.items()}
    for name in sorted({name for episode in episodes for name in episode.patches}):
        numbered = [np.insert(each.patches[name], 0, i, 1) for i, each in enumerate(episodes) if name in each.patches]
        arrays[_PATCHES + name] = np.concatenate(numbered)
    if any(each.action_masks is not None for each in episodes):
        arrays[_MASKS] = np.concatenate([_masks(each) for each in episodes])
    buffer = io.BytesIO()
    # Snapshots are mostly zeros, which the fastest level packs as well as the slowest.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, value in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)
    return buffer.getvalue()


def read(source: Path | bytes, spaces: Spaces, without: Collection[str] = ()) -> list[Episode]:
    """The arrays named in `without` are not read, and have no columns. Patches go with `snapshots`."""
    with _opened(source) as file:
        columns: dict[str, Any] = {name: file[name if name in file else _FORMAT_1[name]].tolist() for name in _SCALARS}
        for name, counts in rows_of(file["lengths"], file["steps"]).items():
            array = np.empty((counts.sum(), 0)) if name in without else file[name]
            columns[name] = np.split(array, counts.cumsum()[:-1])
        columns["truncated"] = (file["truncated"] if "truncated" in file else ~file["terminated"]).tolist()
        count = len(columns["seed"])
        if _MASKS in file:
            columns[_MASKS] = np.split(file[_MASKS], (file["lengths"] + 1).cumsum()[:-1])
        scenes = columns["scene"] = [Scene() for _ in range(count)]
        patches = columns["patches"] = [Patches() for _ in range(count)]
        for name in file:
            owner, is_scene, field = name.partition(_SCENE)
            if is_scene:
                value = file[name]
                for scene in [scenes[int(owner[:-1])]] if owner else scenes:
                    scene[field] = value
            elif name.startswith(_PATCHES) and "snapshots" not in without:
                table = file[name]
                for part in np.split(table, np.flatnonzero(np.diff(table[:, 0])) + 1):
                    patches[int(part[0, 0])][name.removeprefix(_PATCHES)] = part[:, 1:]
    return [Episode(spaces, **dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def count(path: Path) -> int:
    with _opened(path) as file:
        return len(file["lengths"])


def checksums(path: Path) -> list[int]:
    """Those that the archive holds of its arrays."""
    with _opened(path) as file:
        return file.checksums()


def _masks(episode: Episode) -> np.ndarray:
    unmasked = np.ones((len(episode) + 1, episode.spaces.action_size), bool)
    return unmasked if episode.action_masks is None else episode.action_masks


class _Arrays:
    """What `np.load` gives, but for its parsing of the same few headers in every file, which is most of its time."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._members = archive, {each.filename.removesuffix(".npy"): each for each in archive.filelist}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __getitem__(self, name: str) -> np.ndarray:
        content = self._archive.read(self._members[name])
        start = content.index(b"\n", _BEFORE_HEADER) + 1
        shape, by_column, dtype = _header(content[:start])
        return np.frombuffer(content, dtype, offset=start).reshape(shape, order="F" if by_column else "C").copy()

    def checksums(self) -> list[int]:
        return [each.CRC for each in self._members.values()]


@lru_cache(1024)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream := io.BytesIO(text))
    return np.lib.format.read_array_header_1_0(stream)


@contextmanager
def _opened(source: Path | bytes) -> Iterator[_Arrays]:
    try:
        with zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
            yield _Arrays(archive)
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        name = f"The episode file {source}" if isinstance(source, Path) else "An episode in the checkpoint"
        raise UserError(f"{name} is missing or damaged: {error}") from error
