"""The folders that adapting adds to a run: one for each reward, never written over."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from tasks.errors import UserError
from worldmodel.runs.folder import RunFolder, read_json, reading, write_json
from worldmodel.runs.migrations import FORMAT_VERSION, migrate_record

if TYPE_CHECKING:  # it loads dm_control, which `info` and `list` need not wait for
    from tasks.rewards.base import Reward

_RECORD, _LOCK = "adaptation.json", "writer.lock"


class AdaptationFolder:
    """It is made inside an unfinished adaptation's folder, and counts once it is published."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights = path / "policy.safetensors"
        self.shots = path / "episodes"
        self.metrics = path / "metrics.jsonl"

    def publish(self, run: RunFolder) -> "AdaptationFolder":
        """Move a finished adaptation to the run's next number."""
        name = re.sub(r"[^\w-]", "_", self.record["reward"])[:60]
        with filelock.FileLock(run.adaptations / _LOCK):  # another process may be adapting too
            number = 1 + max(map(_number, run.adaptations.iterdir()))
            return AdaptationFolder(self.path.rename(run.adaptations / f"{number:03d}-{name}"))

    @classmethod
    def all_in(cls, run: RunFolder) -> list["AdaptationFolder"]:
        """Oldest first."""
        return [
            cls(path) for path in sorted((file.parent for file in run.adaptations.glob(f"*/{_RECORD}")), key=_number)
        ]

    @cached_property
    def record(self) -> dict[str, Any]:
        with reading(path := self.path / _RECORD):
            return migrate_record(read_json(path), path)

    def write(self, record: dict[str, Any]) -> None:
        self.record = record | {"format_version": FORMAT_VERSION}
        write_json(self.path / _RECORD, self.record)

    def add_evaluation(self, evaluation: dict[str, Any]) -> None:
        with filelock.FileLock(self.path.parent / _LOCK):
            record = AdaptationFolder(self.path).record
            self.write(record | {"evaluations": [*record["evaluations"], evaluation]})


def choose(stored: list[AdaptationFolder], reward: "Reward | str", shots: int, steps: int | None) -> AdaptationFolder:
    """Of those adapted to this very reward (or to this bare name), the newest with the most exploration."""

    def fits(record: dict[str, Any]) -> bool:
        if record["shots"] != shots or steps not in (None, record["steps"]):
            return False
        if isinstance(reward, str):
            return bool(record["reward"] == reward)
        return (record["reward"].partition("#")[0], record["source"]) == (reward.name, reward.source)

    if matching := [each for each in stored if fits(each.record)]:
        return max(reversed(matching), key=lambda each: each.record["steps"])
    name = reward if isinstance(reward, str) else reward.name
    have = sorted({"{reward} ({shots} shots, {steps} steps)".format(**each.record) for each in stored})
    raise UserError(
        f"No policy fits {name!r} as it is written now, with {shots} shots{f' at {steps} steps' if steps else ''}. "
        f"Adapt to it first. Stored: {', '.join(have) or 'none'}."
    )


def _number(path: Path) -> int:
    digits = path.name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0
