"""Environment variables and log levels that we need for a while. The process is the user's, so each is put back."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOW_SPIN = {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "300")}
"""OpenMP reads this when torch loads. With its default, idle threads spin for so long that training beside any other
busy process is ten times slower."""


@contextmanager
def environment_defaults(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of `variables` that the user has not set, and remove them afterwards."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def importing() -> Iterator[None]:
    """Surround our imports of libraries, and remove the variables that those set as they load."""
    before = set(os.environ)
    try:
        with environment_defaults(LOW_SPIN):
            yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]


@contextmanager
def quiet_loggers(level: int, *names: str) -> Iterator[None]:
    """Raise these loggers to at least `level`, and put them back afterwards."""
    before = {logger: logger.level for logger in map(logging.getLogger, names) if logger.level < level}
    for logger in before:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, own in before.items():
            logger.setLevel(own)
