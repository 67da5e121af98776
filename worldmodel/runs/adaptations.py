"""The folders that adapting adds to a run: one for each reward, never written over."""

import hashlib
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock

from tasks.errors import RunError, UserError
from worldmodel.progress import say
from worldmodel.runs.atomic import write_atomically
from worldmodel.runs.folder import RunFolder, read_json, reading, write_json
from worldmodel.runs.migrations import FORMAT_VERSION, migrate_record

RECORD, _LOCK = "adaptation.json", "writer.lock"
_REQUIRED = {
    "id",
    "time",
    "reward",
    "reads",
    "source",
    "label",
    "steps",
    "shots",
    "planner",
    "settings",
    "forecast",
    "evaluations",
}


class AdaptationFolder:
    """One stored policy. It is made inside an unfinished adaptation's folder, and counts once it is published."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights = path / "policy.safetensors"
        self.shots = path / "episodes"
        self.metrics = path / "metrics.jsonl"

    def publish(self, run: RunFolder) -> "AdaptationFolder":
        """Move a finished adaptation to the run's next number."""
        name = re.sub(r"[^\w-]", "_", self.record["reward"])[:60]
        with writing_beside(run):
            number = 1 + max(map(_number, run.adaptations.iterdir()))
            return AdaptationFolder(self.path.rename(run.adaptations / f"{number:03d}-{name}"))

    @classmethod
    def all_in(cls, run: RunFolder) -> list["AdaptationFolder"]:
        """A run's adaptations, oldest first. One with a damaged record is listed too, and fails when it is read."""
        return [cls(path) for path in sorted(run.adaptations.glob("*"), key=_number) if _number(path) and path.is_dir()]

    @classmethod
    def readable_in(cls, run: RunFolder) -> tuple[list["AdaptationFolder"], list[str]]:
        """Those whose records can be read, and what is wrong with each of the others."""
        readable, problems = [], []
        for each in cls.all_in(run):
            try:
                readable += [each] if each.record else []
            except UserError as error:
                problems.append(str(error))
        return readable, problems

    @cached_property
    def record(self) -> dict[str, Any]:
        try:
            with reading(path := self.path / RECORD):
                record = read_json(path)
                if record.get("format_version", 1) <= FORMAT_VERSION and (missing := _REQUIRED - record.keys()):
                    raise ValueError(f"it has no {', '.join(sorted(missing))}")
        except UserError as error:
            raise UserError(f"{error}. Restore it, or delete its folder and adapt again.") from error
        with reading(path):
            return migrate_record(record, path)

    def write(self, record: dict[str, Any]) -> None:
        self.record = record | {"format_version": FORMAT_VERSION}
        write_json(self.path / RECORD, self.record)

    def add_trajectories(self, data: bytes) -> str | None:
        """The name of the file that holds them, if one could be written."""
        name = f"trajectories-{hashlib.sha256(data).hexdigest()[:12]}.npz"
        with suppress(RunError):
            if self.path.exists():
                write_atomically(self.path / name, data)
                return name
        return None

    def add_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Record a result. A run that cannot be written is still worth evaluating, so there this only warns."""
        try:
            with filelock.FileLock(self.path.parent / _LOCK):
                record = AdaptationFolder(self.path).record
                self.write(record | {"evaluations": [*record["evaluations"], evaluation]})
        except (OSError, RunError) as error:
            say(f"This result is not recorded in the run. {error}")


def writing_beside(run: RunFolder) -> filelock.BaseFileLock:
    """Held while writing directly in `adaptations/`, since another process may be adapting too."""
    return filelock.FileLock(run.adaptations / _LOCK)


def names_apart(names: Iterable[str]) -> list[str]:
    """Two rewards may share a name. The second `goal` becomes `goal#2`."""
    apart: list[str] = []
    for name in names:
        numbered = (f"{name.partition('#')[0]}#{number}" for number in itertools.count(2))
        apart.append(next(each for each in itertools.chain([name], numbered) if each not in apart))
    return apart


def _number(path: Path) -> int:
    digits = path.name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0
