"""Ctrl-C and SIGTERM, put off until the work can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """The work was saved, and stopped because of this signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Interruption:
    def __init__(self, patient: bool) -> None:
        self._patient = patient
        self.number = 0
        """The signal that came, if one did."""

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        # A scheduler may send SIGTERM again and again, but a second Ctrl-C is a person who will not wait.
        if self.number and number == signal.SIGINT and not self._patient:
            raise KeyboardInterrupt
        self.number = number


@contextmanager
def deferred_signals(patient: bool = False) -> Iterator[Interruption]:
    before, interruption = {number: signal.getsignal(number) for number in SIGNALS}, Interruption(patient)
    interruption.listen()
    try:
        yield interruption
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)
