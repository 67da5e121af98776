"""An append-only folder of episodes, numbered in the order in which they ended."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from tasks import episode_files
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.runs.atomic import write_atomically

BULK = ("snapshots", "frames", "step_observations")
"""The arrays that make up nearly all of a file."""
_STEPS_A_FILE = 50_000


class EpisodeStore:
    """It sees the episodes that were there when it was opened, and those that it appends.

    A file holds one or more episodes, and is named by the number of its first. At least `expected` must be there.
    """

    def __init__(self, path: Path, spaces: Spaces, expected: int = 0) -> None:
        self._path, self._spaces = path, spaces
        self._firsts = sorted(int(file.stem) for file in path.glob("*.npz") if file.stem.isdecimal())
        self._count = self._firsts[-1] + episode_files.count(self._file(self._firsts[-1])) if self._firsts else 0
        self._expected = expected
        self._waiting: list[Episode] = []
        self._waiting_steps = 0

    def __len__(self) -> int:
        return self._count + len(self._waiting)

    def append(self, episode: Episode, wait: bool = False) -> None:
        """With `wait`, the episode may stay in memory until `flush`, to share a file with those that follow."""
        self._waiting.append(episode)
        self._waiting_steps += episode.steps
        if not wait or episode.spaces.images or self._waiting_steps >= _STEPS_A_FILE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            write_atomically(self._file(self._count), episode_files.to_bytes(self._waiting))
            self._firsts.append(self._count)
            self._count, self._waiting, self._waiting_steps = len(self), [], 0

    def rewind(self, count: int) -> None:
        """Go back to a moment of `flush` with `count` episodes, because those after it will be taken again."""
        while self._firsts and self._firsts[-1] >= count:
            self._file(self._firsts.pop()).unlink()
        self._count = min(self._count, count)

    @property
    def size(self) -> int:
        """How many episodes the files should hold."""
        return max(self._count, self._expected)

    def read(self, until: int | None = None, without: Collection[str] = (), start: int = 0) -> Iterator[Episode]:
        """Read one file at a time. With `until`, give only what existed when the run had taken that many steps."""
        return (episode for _, episode in self.numbered(range(start, self.size), until, without))

    def numbered(
        self, numbers: Iterable[int], until: int | None = None, without: Collection[str] = ()
    ) -> Iterator[tuple[int, Episode]]:
        """As `read`, for the episodes with these numbers, each with its number."""
        for first, wanted in groupby(numbers, self._first_in_file):
            episodes = episode_files.read(self._file(first), self._spaces, without)
            for number in wanted:
                if number >= (end := first + len(episodes)):
                    raise UserError(f"The episode file {self._file(end)} is missing or damaged: it is not there.")
                episode = episodes[number - first] if until is None else episodes[number - first].until(until)
                if len(episode):
                    yield number, episode

    def by_file(self, numbers: Iterable[int]) -> list[list[int]]:
        return [list(part) for _, part in groupby(numbers, self._first_in_file)]

    def checksums(self) -> dict[int, list[int]]:
        """They change with any episode, and not when the files are copied."""
        return {first: episode_files.checksums(self._file(first)) for first in self._firsts}

    def _first_in_file(self, number: int) -> int:
        place = bisect_right(self._firsts, number)
        return self._firsts[place - 1] if place else 0

    def _file(self, number: int) -> Path:
        return self._path / f"{number:07d}.npz"
