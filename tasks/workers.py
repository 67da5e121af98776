"""Objects that live in other processes.

Workers are fresh interpreters, not `multiprocessing` children: they never import the user's main
module, so scripts need no `__main__` guard, and they inherit no GL or OpenMP state.
"""

import ctypes
import functools
import importlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, cast

import cloudpickle
import psutil

from tasks.errors import RunError, UserError

Builder = Callable[[], Any]
_START_SECONDS, _KILLED = 120, -9  # SIGKILL, which Windows has no name for
_WINDOWS = sys.platform == "win32"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Our own `tasks` goes first on the path, whatever the current folder holds.
_BOOT = "import sys; sys.path.insert(0, sys.argv[1]); import tasks.workers; tasks.workers.serve(int(sys.argv[2]))"


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class WorkerLost(RunError):
    """A worker process died, or hung."""


def start(builders: list[Builder], processes: bool, timeout: float | None = None) -> "list[_Local | Process]":
    """Start a worker for each builder. What cannot be pickled (a closure over a lock, say) runs in this process.

    A worker holds what its builder makes: a callable with a `close` method. Each `send` is answered by one `receive`.
    A process that takes more than `timeout` seconds over one answer has hung.
    """
    return [*(processes_of(builders, timeout) if processes else ())] or [_Local(builder) for builder in builders]


def processes_of(builders: list[Builder], timeout: float | None = None) -> "list[Process]":
    """A process for each builder, or none at all if they cannot be pickled."""
    try:
        payloads = [cloudpickle.dumps(builder) for builder in builders]
    except (TypeError, ValueError, pickle.PicklingError):
        return []
    return [Process(payload, timeout) for payload in payloads]


class _Local:
    def __init__(self, builder: Builder) -> None:
        self._target = builder()
        self._arguments: tuple[Any, ...] = ()

    def send(self, *arguments: Any) -> None:
        self._arguments = arguments

    wake = send

    def receive(self) -> Any:
        return self._target(*self._arguments)

    def close(self) -> None:
        self._target.close()


class Process:
    def __init__(self, payload: bytes, timeout: float | None = None, variables: Mapping[str, str] = ONE_THREAD) -> None:
        self._timeout, self._starting = timeout, True
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(Path(__file__).parent.parent), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict(variables),
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self.send(sys.path, payload)

    def send(self, *arguments: Any) -> None:
        with suppress(OSError):  # `receive` reports the death
            pickle.dump(arguments, self._requests)
            self._requests.flush()

    def wake(self, *arguments: Any, here: bool = False) -> None:
        """`send`, for a caller that goes on working. The worker starts on another core, or on the caller's if `here`.

        Linux expects the writer of a pipe to wait, and would often give the worker its core while another is idle.
        """
        if sys.platform != "linux" or len(cores := os.sched_getaffinity(0)) == 1:
            self.send(*arguments)
            return
        own = {_c_library().sched_getcpu()}
        with suppress(OSError):
            os.sched_setaffinity(self._process.pid, own if here else cores - own)
        self.send(*arguments)
        with suppress(OSError):
            os.sched_setaffinity(self._process.pid, cores)

    def fileno(self) -> int:
        return self._replies.fileno()

    def signal(self, number: int) -> None:
        # Windows can only end a process, which then goes on from its last checkpoint.
        self._process.send_signal(signal.SIGTERM if _WINDOWS else number)

    def receive(self) -> Any:
        allowed, self._starting = self._timeout and self._timeout + _START_SECONDS * self._starting, False
        if not ready([self], allowed):
            self._process.kill()
            raise WorkerLost(
                f"A worker process gave no answer for {self._timeout:g} seconds. If the environment is "
                "that slow, raise compute.worker_timeout."
            )
        try:
            reply = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = " It was killed, perhaps for lack of memory." if status == _KILLED else ""
            raise WorkerLost(f"A worker process died with status {status}.{cause}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._requests.close()
        self._replies.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def ready(processes: Iterable[Process], timeout: float | None) -> list[Process]:
    """Wait until any of the processes has a reply, and return those that have."""
    by_number = {process.fileno(): process for process in processes}
    numbers = _poll_pipes(list(by_number), timeout) if _WINDOWS else wait(list(by_number), timeout)
    return [by_number[cast(int, number)] for number in numbers]


def _poll_pipes(descriptors: list[int], timeout: float | None) -> list[int]:
    """Windows cannot wait on an anonymous pipe, but it can look into one."""
    runtime, windows = importlib.import_module("msvcrt"), importlib.import_module("_winapi")

    def is_ready(descriptor: int) -> bool:
        try:
            return bool(windows.PeekNamedPipe(runtime.get_osfhandle(descriptor))[0])
        except OSError:  # it was closed, which reading will report
            return True

    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not (found := list(filter(is_ready, descriptors))) and time.monotonic() < deadline:
        time.sleep(0.0005)
    return found


def serve(parent: int) -> None:
    """A worker's main loop. It ends when the parent closes its pipe, or is gone."""
    threading.Thread(target=_follow_parent, args=(parent,), daemon=True).start()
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
            except (UserError, RunError) as error:
                reply = error
            except Exception:
                reply = RuntimeError(f"A worker process failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies)
            replies.flush()
    if target:
        target.close()


def _follow_parent(parent: int) -> None:
    """A worker that is busy, or hung, would not notice the closed pipe."""
    # On Windows a process keeps its dead parent's id, and a launcher may stand between the two.
    first = os.getppid()
    while os.getppid() == first and psutil.pid_exists(parent):
        time.sleep(0.5)
    os._exit(1)
