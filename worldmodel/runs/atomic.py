"""The one way that anything is written into a run folder."""

import os
from contextlib import suppress
from pathlib import Path

from tasks.errors import RunError

PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes) -> None:
    """Afterwards `path` holds either all of `data` or what it held before."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
