"""An append-only folder of episodes, numbered in the order in which they ended."""

from collections.abc import Iterator
from pathlib import Path

from tasks.episodes import Episode
from tasks.spaces import Spaces
from worldmodel.replay.files import write_atomically


class EpisodeStore:
    """Sees the episodes that were there when it was opened, and those that it appends."""

    def __init__(self, path: Path, spaces: Spaces) -> None:
        self._path, self._spaces = path, spaces
        # From the highest number, so that a missing file is an error and is never written over.
        self._count = 1 + max((int(file.stem) for file in path.glob("*.npz") if file.stem.isdecimal()), default=-1)

    def __len__(self) -> int:
        return self._count

    def append(self, episode: Episode) -> None:
        write_atomically(self._file(self._count), episode.to_bytes())
        self._count += 1

    def read(self, until: int | None = None, snapshots: bool = True) -> Iterator[Episode]:
        """One at a time. With `until`, only what existed when the run had taken that many steps."""
        for index in range(self._count):
            episode = Episode.read(self._file(index), self._spaces, snapshots)
            if until is not None:
                episode = episode.until(until)
            if len(episode):
                yield episode

    def _file(self, index: int) -> Path:
        return self._path / f"{index:07d}.npz"
