"""Safe writing. A file or a folder appears whole or not at all, and an export replaces only an earlier export."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tasks.errors import RunError, UserError

PARTIAL = ".partial"
_MARK = ".worldmodel-export"


def write_atomically(path: Path, data: bytes) -> None:
    """Afterwards `path` holds either all of `data` or what it held before."""
    with atomic_file(path) as file:
        file.write(data)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def check_file(path: Path, suffix: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse a name that promises another format, and a file that we did not write."""
    if path.suffix.lower() not in (suffix, ""):
        raise UserError(f"This is written as a {suffix} file and in no other format, so it cannot be named {path}.")
    if path.exists() and not (path.is_file() and is_ours(path)):
        raise UserError(f"{path} exists and is not an earlier export. Choose another name.")


def check_folder(folder: Path, ours: Collection[str] | None = None) -> None:
    """Refuse a folder that we did not write, or that now holds other files than `ours`, where those are known."""
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise UserError(f"{folder} exists and is not an earlier export. Give --out a new folder.")
    if ours is not None and (others := _files(folder) - {*ours, _MARK}):
        raise UserError(f"{folder} holds {min(others)}, which is no part of this export. Give --out a new folder.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a path to make the folder at, and afterwards moves it into place."""
    check_folder(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch).resolve() / "new"
        yield draft
        (draft / _MARK).touch()
        check_folder(folder, _files(draft))
        if folder.exists():
            shutil.move(folder, Path(scratch) / "earlier")
        draft.rename(folder)


def _files(folder: Path) -> set[str]:
    names = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    return {name.as_posix() for name in names if "__pycache__" not in name.parts}
