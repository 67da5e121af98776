"""The run folder's layout, its manifest and its lock. docs/runs.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import safetensors

from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.runs.atomic import PARTIAL, write_atomically
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.migrations import FORMAT_VERSION, migrate_manifest

FORMAT = "worldmodel-run"
MANIFEST, MLFLOW_NOTE, _LOCK = "run.json", "mlflow.json", "writer.lock"
_REQUIRED = {"id", "env", "env_kwargs", "spaces", "episode_steps", "preset", "config", "versions", "status"}
_PACKAGES = ("worldmodel-explorer", "torch", "lightning", "gymnasium", "dm_control", "mujoco", "numpy")


class Progress(NamedTuple):
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    succeeded: bool = False
    under_way: bool = False
    """Whether the checkpoint holds episodes that have not ended."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.checkpoint = self.path / "checkpoints" / "latest.safetensors"
        self.first_weights = self.checkpoint.with_name("inherited.safetensors")
        self.metrics = self.path / "metrics.jsonl"
        self.adaptations = self.path / "adaptations"
        self.report = self.path / "report" / "report.html"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        if not (self.path / MANIFEST).is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {MANIFEST}.")
        manifest = read_json(self.path / MANIFEST)
        if manifest.get("format") != FORMAT:
            raise UserError(f"{self.path} is not a run folder: its {MANIFEST} belongs to something else.")
        if not isinstance(manifest.get("format_version"), int):
            raise UserError(f"{self.path / MANIFEST} is missing or damaged: it has no format_version.")
        if manifest["format_version"] <= FORMAT_VERSION and (missing := _REQUIRED - manifest.keys()):
            raise UserError(f"{self.path / MANIFEST} is missing or damaged: it has no {', '.join(sorted(missing))}.")
        with reading(self.path / MANIFEST):
            return migrate_manifest(manifest, self.path / MANIFEST)

    @cached_property
    def spaces(self) -> Spaces:
        with reading(self.path / MANIFEST):
            return Spaces.from_description(self.manifest["spaces"])

    def holds_run(self) -> bool:
        """Whether a run was started here. A folder that holds anything else is refused."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a new or empty folder.")
        names = {entry.name for entry in self.path.glob("*")} - {_LOCK, MANIFEST + PARTIAL}
        if names and MANIFEST not in names:
            raise UserError(
                f"{self.path} is not empty, and is not a run: it has no {MANIFEST}. Give --out a new or empty folder."
            )
        return bool(names and self.manifest)

    def has_begun(self) -> bool:
        """Whether a run here has stored a step. Until then any other run may take its place."""
        return self.holds_run() and bool(self.progress().steps or self._holds_work())

    def writing(self) -> AbstractContextManager[object]:
        """Be the folder's one explorer."""
        return only_writer(self.path, f"Another process is exploring in {self.path}.")

    def update_manifest(self, **entries: Any) -> None:
        before = self.manifest if self.holds_run() else {"format": FORMAT, "format_version": FORMAT_VERSION}
        self.manifest = before | entries
        vars(self).pop("spaces", None)
        write_json(self.path / MANIFEST, self.manifest)

    @property
    def inherited(self) -> Progress:
        """The steps and episodes that it took over from the run that it started from."""
        record = self.manifest.get("start_from")
        return Progress(record["steps"], record["episodes"]) if record else Progress()

    def episodes(self) -> EpisodeStore:
        return EpisodeStore(self.path / "episodes", self.spaces, expected=self.progress().episodes)

    def progress(self) -> Progress:
        """How far the run was at its last checkpoint. A run writes an empty one before it stores anything."""
        if not (self.checkpoint.exists() or self._holds_work()):
            return Progress()
        if not self.checkpoint.exists():
            raise UserError(
                f"{self.checkpoint} is missing, and the run cannot go on without it. Its other files are left as "
                "they are. Restore it from a copy, or explore into a new folder."
            )
        with reading(self.checkpoint), safetensors.safe_open(self.checkpoint, "numpy") as file:
            return Progress(**json.loads(file.metadata()["progress"]))

    def kept_model(self, steps: int) -> Path:
        return self.checkpoint.with_name(f"model-{steps}.safetensors")

    def kept_steps(self) -> list[int]:
        files = self.checkpoint.parent.glob("model-*.safetensors")
        return sorted(int(steps) for file in files if (steps := file.stem.removeprefix("model-")).isdecimal())

    def read_metrics(self) -> list[dict[str, float]]:
        return read_rows(self.metrics)

    def _holds_work(self) -> bool:
        return any(self.path.glob("episodes/*.npz")) or bool(self.kept_steps()) or any(self.adaptations.glob("*"))


def only_writer(folder: Path, refusal: str) -> AbstractContextManager[object]:
    """Lock `folder`, or refuse at once. The lock goes with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(refusal) from None


@cache
def versions() -> dict[str, str]:
    return {package: metadata.version(package) for package in _PACKAGES}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("expected a JSON object")
        return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def read_rows(path: Path) -> list[dict[str, float]]:
    with reading(path):
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_rows(path: Path, rows: list[dict[str, float]]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def read_mlflow_note(folder: Path) -> dict[str, Any]:
    """The note of a run or an adaptation. It can be made again from MLflow, so a damaged one counts as none."""
    try:
        return read_json(folder / MLFLOW_NOTE)
    except UserError:
        return {}


def mlflow_location(folder: Path) -> dict[str, Any]:
    """Where a run, or an adaptation, was last mirrored to."""
    note = read_mlflow_note(folder)
    return {name: note.get(name) for name in ("tracking_uri", "run_id")}
