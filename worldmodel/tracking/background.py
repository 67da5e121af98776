"""Mirroring on a thread of its own, so that tracking never stalls or ends the work."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from tasks.errors import UserError
from worldmodel.progress import say
from worldmodel.runs.folder import RunFolder
from worldmodel.tracking import backend
from worldmodel.tracking.sync import MlflowSync

_PAUSE, _SERVER_PATIENCE, _FILE_PATIENCE, _GIVEN_UP_FOR = 5, 15, 120, 600
"""The seconds between deliveries, that a server or a database file may be silent, and until we wait for it again."""
_LATER = "What is missed is sent by the next explore, adapt, evaluate or report of this run."
_given_up: dict[str, float] = {}


class BackgroundSync:
    """Runs `deliver` until it has succeeded since the last `update`. Leaving its `with` block waits for that."""

    def __init__(self, runs: Path, experiment: Callable[[], str], deliver: Callable[[MlflowSync], None]) -> None:
        self._runs, self._uri, self._experiment, self._deliver = runs, backend.tracking_uri(runs), experiment, deliver
        self._local, self._warned = self._uri.startswith("sqlite"), False
        self._due, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._answered_at, self._abandoned = time.monotonic(), False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(backend.quiet_mlflow())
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
        with self._stack:
            while self._thread.is_alive() and time.monotonic() - self._answered_at < patience:
                self._thread.join(0.1)
            if self._thread.is_alive():
                _given_up[self._uri], self._abandoned = time.monotonic() + _GIVEN_UP_FOR, True
                self._warn("gives no answer.")

    def _work(self) -> None:
        sync, last_tries = None, 3 if self._local else 1  # a database file is only ever busy
        while last_tries and self._due.wait() and not self._abandoned:
            last = self._ending.is_set()
            self._due.clear()
            try:
                backend.knock(self._uri)
                sync = sync or MlflowSync(self._runs, self._uri, self._experiment(), self._answered)
                self._deliver(sync)
                last_tries *= not last
            except Exception as error:
                if reason := str(error) if isinstance(error, UserError) else backend.refusal(error, self._uri):
                    self._warn(f"did not get everything: {reason.rstrip('.')}.")
                    last_tries *= not last
                else:
                    self._due.set()
                    last_tries -= last
                    if not (self._local and last_tries):
                        self._warn(f"failed ({type(error).__name__}).")  # its own text may quote the URI's password
            if self._ending.wait(_PAUSE):
                self._due.set()

    def _answered(self) -> None:
        if self._abandoned:  # MLflow is no longer kept quiet, and the folder's lock is wanted by the next command
            raise TimeoutError
        self._answered_at = time.monotonic()

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            say(f"MLflow at {backend.without_credentials(self._uri)} {problem} The work goes on. {_LATER}")


class Tracker(BackgroundSync):
    """Keeps MLflow up to date with one run folder."""

    def __init__(self, folder: RunFolder) -> None:
        path = folder.path  # read anew each time, since the folder is what has changed
        super().__init__(path.parent, lambda: RunFolder(path).manifest["env"], lambda sync: sync.send(RunFolder(path)))


def sync_now(folder: RunFolder) -> None:
    if os.access(folder.path, os.W_OK):  # a read-only run has gained nothing to send
        with Tracker(folder):
            pass
