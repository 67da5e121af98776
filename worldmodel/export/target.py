"""An export's folder appears whole or not at all, and replaces nothing but an earlier export."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tasks.errors import UserError

_MARK = ".worldmodel-export"


def check_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and ((folder / _MARK).exists() or not any(folder.iterdir()))):
        raise UserError(f"{folder} exists and is not an earlier export. Give --out a new folder.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A path to make the folder at, from where it is moved into place."""
    check_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch).resolve() / folder.name
        yield draft
        (draft / _MARK).touch()
        if folder.exists():
            shutil.move(folder, Path(scratch) / ".earlier")
        draft.rename(folder)
