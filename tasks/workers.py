"""Objects that live in other processes.

Workers are fresh interpreters, not `multiprocessing` children: they never import the user's main
module, so scripts need no `__main__` guard, and they inherit no GL or OpenMP state.
"""

import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol, cast

import cloudpickle

from tasks.errors import UserError


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker(Protocol):
    """Holds one callable with a `close` method. Every `send` is answered by one `receive`."""

    def send(self, *arguments: Any) -> None: ...
    def receive(self) -> Any: ...
    def close(self) -> None: ...


def start(builders: list[Callable[[], Any]], processes: bool) -> list[Worker]:
    """One worker for each builder. What cannot be pickled (a closure over a lock, say) runs here."""
    if processes:
        with suppress(TypeError, ValueError, pickle.PicklingError):
            payloads = [cloudpickle.dumps(builder) for builder in builders]
            return [_Process(payload) for payload in payloads]
    return [_Local(builder) for builder in builders]


class _Local:
    def __init__(self, builder: Callable[[], Any]) -> None:
        self._target = builder()
        self._arguments: tuple[Any, ...] = ()

    def send(self, *arguments: Any) -> None:
        self._arguments = arguments

    def receive(self) -> Any:
        return self._target(*self._arguments)

    def close(self) -> None:
        self._target.close()


class _Process:
    def __init__(self, payload: bytes) -> None:
        # Our own `tasks` goes first on the path, whatever the current folder holds.
        boot = "import sys; sys.path.insert(0, sys.argv[1]); import tasks.workers; tasks.workers.serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", boot, str(Path(__file__).parent.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self.send(sys.path, payload)

    def send(self, *arguments: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports the death
            pickle.dump(arguments, self._requests)
            self._requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeError(f"A worker process died with status {self._process.wait()}.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def serve() -> None:
    """A worker's main loop. It ends when the parent's pipe closes, so no worker outlives its parent."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent needs us while it saves
        signal.signal(number, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what users print must not land in the replies
    target = None
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), replies:
        sys.path[:], payload = pickle.load(requests)
        while True:
            arguments = pickle.load(requests)
            try:
                target = target or pickle.loads(payload)()
                reply = target(*arguments)
            except UserError as error:
                reply = error
            except Exception:
                reply = RuntimeError(f"A worker process failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies)
            replies.flush()
    if target:
        target.close()
