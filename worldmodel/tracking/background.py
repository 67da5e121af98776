"""Mirroring on a thread of its own, so that tracking never stalls or ends the work."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from worldmodel.progress import say
from worldmodel.runs.folder import RunFolder
from worldmodel.tracking import backend
from worldmodel.tracking.sync import MlflowSync

_PAUSE, _SERVER_PATIENCE, _FILE_PATIENCE, _GIVEN_UP_FOR = 5, 15, 120, 600
"""Seconds: between deliveries; that a server, or a database file, may be silent; and before we wait for it again."""
_given_up: dict[str, float] = {}


class BackgroundSync:
    """Runs `deliver` until it has succeeded since the last `update`. Leaving its `with` block waits for that."""

    def __init__(self, runs: Path, experiment: Callable[[], str], deliver: Callable[[MlflowSync], None]) -> None:
        self._runs, self._uri, self._experiment, self._deliver = runs, backend.tracking_uri(runs), experiment, deliver
        self._local, self._warned = self._uri.startswith("sqlite"), False
        self._due, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._answered_at = time.monotonic()

    def __enter__(self) -> Self:
        backend.import_mlflow()
        self._thread.start()
        return self

    def update(self) -> None:
        self._due.set()

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._due.set()
        self._answered()
        patience = _FILE_PATIENCE if self._local else _SERVER_PATIENCE
        if time.monotonic() < _given_up.get(self._uri, 0):
            patience = 1
        while self._thread.is_alive() and time.monotonic() - self._answered_at < patience:
            self._thread.join(0.1)
        if self._thread.is_alive():
            _given_up[self._uri] = time.monotonic() + _GIVEN_UP_FOR
            self._warn("gives no answer")

    def _work(self) -> None:
        sync, last_tries = None, 3 if self._local else 1  # a database file is only ever busy
        while last_tries and self._due.wait():
            last = self._ending.is_set()
            self._due.clear()
            try:
                sync = sync or MlflowSync(self._runs, self._uri, self._experiment(), self._answered)
                self._deliver(sync)
                if last:
                    return
            except Exception as error:
                self._due.set()
                last_tries -= last
                if not (self._local and last_tries):
                    self._warn(f"failed ({type(error).__name__})")  # its own text may quote the URI's password
            if self._ending.wait(_PAUSE):
                self._due.set()

    def _answered(self) -> None:
        self._answered_at = time.monotonic()

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            say(
                f"MLflow at {backend.without_credentials(self._uri)} {problem}. The work goes on. What is missed "
                "is sent once it answers, or by the next explore, adapt, evaluate or report of this run."
            )


class Tracker(BackgroundSync):
    """One run folder's mirror. A moved folder gets a new run in its new store."""

    def __init__(self, folder: RunFolder) -> None:
        path = folder.path  # read anew each time, since the folder is what has changed
        super().__init__(path.parent, lambda: RunFolder(path).manifest["env"], lambda sync: sync.send(RunFolder(path)))


def sync_now(folder: RunFolder) -> None:
    with Tracker(folder):
        pass
