"""Where MLflow keeps its runs, and how to reach it."""

import logging
import os
import re
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import quote, unquote, urlsplit

import filelock

from worldmodel.process import environment_defaults, quiet_loggers

if TYPE_CHECKING:
    from mlflow import MlflowClient

STORE, _ARTIFACTS, _SQLITE = "mlflow.db", "mlflow-artifacts", "sqlite:///"
DESTINATION = ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")
"""The variables with which a user says where runs go."""
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # the URL may hold a password
}


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Import MLflow, and for a while turn off its telemetry and its warnings, which quote the URI with any password."""
    with environment_defaults(_QUIET):
        import mlflow  # noqa: F401

        with quiet_loggers(logging.ERROR, "mlflow", "alembic"):
            yield


def uses_own_store() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def tracking_uri(runs: Path) -> str:
    """The store for run folders that lie in `runs`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite(runs / STORE)


def without_credentials(uri: str) -> str:
    scheme, slashes, rest = uri.partition("://")
    if not slashes or rest.startswith("/"):
        return uri
    # The host follows the last @, because people leave a / or a # in their password unescaped.
    return urlsplit(f"{scheme}://{rest.rpartition('@')[2]}")._replace(query="").geturl()


def refusal(error: Exception, uri: str) -> str | None:
    """MLflow's reason, with no credentials, if trying again cannot help. None stands for an outage."""
    from mlflow.exceptions import MlflowException

    status = error.get_http_status_code() if isinstance(error, MlflowException) else 500
    if not isinstance(error, ImportError) and (status >= 500 or status in (408, 429)):
        return None
    reason = " ".join(str(error).replace(uri, without_credentials(uri)).split())
    if password := uri.partition("://")[2].rpartition("@")[0].partition(":")[2]:
        reason = reason.replace(password, "***")
    return re.sub(r"://\S*@", "://", reason)


def store_lock(runs: Path) -> AbstractContextManager[object]:
    """Runs that start together must not create the database, an experiment or a group twice."""
    return filelock.FileLock(runs / f"{STORE}.lock") if os.access(runs, os.W_OK) else nullcontext()


def connect(uri: str, runs: Path) -> "MlflowClient":
    from mlflow import MlflowClient

    path = runs / STORE
    with store_lock(runs):
        if uri == _sqlite(path) and not path.exists():
            # It is made under another name, as a kill would otherwise leave a half-made store that never opens.
            draft = path.with_name(f"{STORE}.{os.urandom(4).hex()}.partial")
            MlflowClient(_sqlite(draft)).search_experiments()
            draft.replace(path)
        client = MlflowClient(uri)
        _follow_move(uri)
        return client


def knock(uri: str) -> None:
    """Fail at once if a server is down. MLflow's calls retry for minutes, and only process-wide settings stop that."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    if uri.startswith(("http:", "https:")):
        http_request(get_default_host_creds(uri), "/health", "GET", max_retries=0, timeout=20)


def artifact_location(uri: str) -> str | None:
    """Left alone, a database store would put artifacts in the current folder. A server chooses for itself."""
    if database := _database(uri):
        return (database.parent / _ARTIFACTS).as_uri()
    return (Path.home() / _ARTIFACTS).as_uri() if uri.startswith(("postgresql", "mysql", "mssql")) else None


def serve(uri: str, port: int) -> NoReturn:
    """Become MLflow's UI, for this machine alone."""
    _follow_move(uri)
    command = [sys.executable, *f"-P -m mlflow server --host 127.0.0.1 --port {port} --workers 1".split()]
    # The URI may hold a password, which a command line would show to every user. Jobs are for features we do not use.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, _QUIET | dict(os.environ) | settings)


def _follow_move(uri: str) -> None:
    """Point a store that was moved or copied at the artifacts beside it. MLflow has no call that does this.

    A store of the user's choice may keep artifacts anywhere, so it is changed only where their folder is gone.
    """
    database, own = _database(uri), uses_own_store()
    if not (database and database.exists() and os.access(database, os.W_OK)):
        return
    here = (database.parent / _ARTIFACTS).as_uri()
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for (there,) in connection.execute(query, [f"file:%/{_ARTIFACTS}"]).fetchall():
            before = Path(unquote(urlsplit(there).path)).parent
            if before == database.parent or (before.exists() and not own):
                continue
            changes = [("experiments", "artifact_location", there, here), ("runs", "artifact_uri", there, here)]
            if own:  # the run folders came along
                changes.append(("tags", "value", str(before), str(database.parent)))
            for table, column, old, new in changes:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": new},
                )


def _database(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).resolve() if uri.startswith(_SQLITE) else None


def _sqlite(path: Path) -> str:
    return _SQLITE + quote(path.as_posix(), safe="/: ")
