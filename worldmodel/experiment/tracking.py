"""MLflow, as a mirror of the run folder. A failure to track is reported, and never ends the work."""

import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import quote, urlsplit

import filelock

from worldmodel.experiment.progress import say
from worldmodel.runs.folder import RunFolder

if TYPE_CHECKING:
    pass

STORE = "mlflow.db"
_BATCH = 900  # MLflow takes 1,000 values a call
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its page for LLMs
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own retries block each call for minutes when a server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


def prepare_mlflow() -> None:
    """Call before MLflow is imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def uses_own_store() -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI")


def serve(uri: str, port: int) -> NoReturn:
    """Become MLflow's UI, for this machine alone."""
    prepare_mlflow()
    command = [sys.executable, *f"-P -m mlflow server --host 127.0.0.1 --port {port} --workers 1".split()]
    # The URI may hold a password, which a command line would show to every user. Jobs are for features we do not use.
    settings = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, command, os.environ | settings)


def tracking_uri(runs: Path) -> str:
    """The store for run folders that lie in `runs`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote((runs / STORE).as_posix(), safe='/: ')}"


def without_credentials(uri: str) -> str:
    parts = urlsplit(uri)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl() if parts.netloc else uri


class Tracker:
    """The MLflow run of one exploration, and its child runs. A moved folder gets a new run in its new store."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._uri = folder, tracking_uri(folder.path.parent)
        self._failed, self._logged_steps = False, -1
        self.run_id = ""
        with self._mirroring():
            self._connect()

    def location(self, run_id: str | None = None) -> dict[str, str | None]:
        return {"tracking_uri": without_credentials(self._uri), "run_id": run_id or self.run_id or None}

    def log_curves(self, rows: list[dict[str, float]]) -> None:
        """Rows of metrics with their `steps`. Those that MLflow already has are passed over."""
        if not self._failed:
            with self._mirroring():
                self._log(self.run_id, [row for row in rows if row["steps"] > self._logged_steps])
                self._logged_steps = int(max([self._logged_steps, *(row["steps"] for row in rows)]))
                self._client.set_tag(self.run_id, "logged_steps", self._logged_steps)

    def set_status(self, status: str) -> None:
        if not self._failed:
            with self._mirroring():
                self._client.set_tag(self.run_id, "budget", self._folder.manifest["config"]["steps"])
                if status == "RUNNING":
                    self._client.update_run(self.run_id, status)
                else:
                    self._client.set_terminated(self.run_id, status)

    def log_adaptation(self, record: dict[str, Any], curves: list[dict[str, float]]) -> str | None:
        """A child run for one adaptation; returns its id."""
        if not self._failed:
            with self._mirroring():
                tags = {"mlflow.parentRunId": self.run_id, "label": record["label"]}
                facts = {name: record[name] for name in ("reward", "steps", "shots", "planner")}
                child = self._create(f"{record['reward']} ({record['label']})", tags, facts | record["settings"])
                forecast = {f"forecast/{name}": value for name, value in record["forecast"].items()}
                self._log(child, [*curves, {"steps": record["steps"], **forecast}])
                self._client.log_text(child, record["source"], "reward.py")
                self._client.set_terminated(child)
                return child
        return None

    def log_evaluation(self, record: dict[str, Any], evaluation: dict[str, Any]) -> None:
        child = record["mlflow"]["run_id"]
        if not self._failed and child and record["mlflow"] == self.location(child):
            with self._mirroring():
                name, (low, high) = f"return/{evaluation['planner']}", evaluation["ci95"]
                summary = {name: evaluation["mean"], f"{name}/ci95_low": low, f"{name}/ci95_high": high}
                episodes = [{"steps": i, f"{name}/episodes": each} for i, each in enumerate(evaluation["returns"])]
                self._log(child, [{"steps": record["steps"], **summary}, *episodes])

    def _connect(self) -> None:
        prepare_mlflow()
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic"):
            logging.getLogger(name).setLevel(logging.WARNING)
        manifest, runs = self._folder.manifest, self._folder.path.parent
        # Runs that start together must not create the database, or the experiment, twice.
        with filelock.FileLock(runs / f"{STORE}.lock") if uses_own_store() else nullcontext():
            self._client: MlflowClient = MlflowClient(self._uri)
            if experiment := self._client.get_experiment_by_name(manifest["env"]):
                self._experiment = experiment.experiment_id
            else:
                # Left alone, a database store puts artifacts in the current folder.
                artifacts = (runs / "mlflow-artifacts").as_uri() if self._uri.startswith("sqlite") else None
                self._experiment = self._client.create_experiment(manifest["env"], artifacts, _TRAINING_VIEW)
        # The id is read from a file, so it is reduced to hexadecimal digits before it enters a query.
        identity = f"{int(manifest['id'], 16):032x}"
        if found := self._client.search_runs([self._experiment], f"tags.run_folder_id = '{identity}'"):
            self.run_id, self._logged_steps = found[0].info.run_id, int(found[0].data.tags.get("logged_steps", -1))
        else:
            tags = {"run_folder_id": identity, "run_folder": str(self._folder.path)}
            versions = {f"version.{name}": version for name, version in manifest["versions"].items()}
            facts = {"env": manifest["env"], "preset": manifest["preset"]}
            self.run_id = self._create(self._folder.path.name, tags, facts | manifest["config"] | versions)
            self.log_curves(self._folder.read_metrics())
            self.set_status("FINISHED")

    def _create(self, name: str, tags: dict[str, Any], parameters: dict[str, Any]) -> str:
        from mlflow.entities import Param

        run_id: str = self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id
        self._client.log_batch(run_id, params=[Param(key, str(value)) for key, value in parameters.items()])
        return run_id

    def _log(self, run_id: str, rows: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(name, value, now, int(row["steps"]))
            for row in rows
            for name, value in row.items()
            if name != "steps" and isinstance(value, int | float) and math.isfinite(value)
        ]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(run_id, metrics[start : start + _BATCH])

    @contextmanager
    def _mirroring(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            # The error's own text may quote the URI with its password.
            say(
                f"MLflow at {without_credentials(self._uri)} failed ({type(error).__name__}). "
                "The work goes on, and the run folder holds all of its results."
            )
