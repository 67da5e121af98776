"""Where MLflow keeps its runs, and how to reach it."""

import logging
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote, urlsplit

import filelock

if TYPE_CHECKING:
    from mlflow import MlflowClient

STORE = "mlflow.db"
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the URL may hold a password
    # MLflow's own retries block each call for minutes when a server is down. We try again ourselves.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def import_mlflow() -> None:
    """Call before anything else imports it."""
    _prepare()
    import mlflow  # noqa: F401

    for name in ("mlflow", "alembic"):  # their warnings quote the URI, with any password
        logging.getLogger(name).setLevel(logging.ERROR)


def uses_own_store() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri(runs: Path) -> str:
    """The store for run folders that lie in `runs`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite(runs / STORE)


def without_credentials(uri: str) -> str:
    scheme, slashes, rest = uri.partition("://")
    if not slashes or rest.startswith("/"):
        return uri
    # From the last @, because people leave a / or a # in their password unescaped.
    return urlsplit(f"{scheme}://{rest.rpartition('@')[2]}")._replace(query="").geturl()


def store_lock(runs: Path) -> AbstractContextManager[object]:
    """Runs that start together must not create the database, an experiment or a group twice."""
    return filelock.FileLock(runs / f"{STORE}.lock") if os.access(runs, os.W_OK) else nullcontext()


def connect(uri: str, runs: Path) -> "MlflowClient":
    from mlflow import MlflowClient

    path = runs / STORE
    with store_lock(runs):
        if uri == _sqlite(path) and not path.exists():
            # Made beside its place, because a kill would otherwise leave a half-made store that never opens again.
            draft = path.with_name(f"{STORE}.{os.urandom(4).hex()}.partial")
            MlflowClient(_sqlite(draft)).search_experiments()
            draft.replace(path)
        return MlflowClient(uri)


def serve(uri: str, port: int) -> NoReturn:
    """Become MLflow's UI, for this machine alone."""
    _prepare()
    command = [sys.executable, *f"-P -m mlflow server --host 127.0.0.1 --port {port} --workers 1".split()]
    # The URI may hold a password, which a command line would show to every user. Jobs are for features we do not use.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, os.environ | settings)


def _prepare() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/: ')}"
