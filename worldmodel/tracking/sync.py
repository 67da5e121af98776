"""Bring MLflow up to date with a run folder. It may be broken off anywhere, and done again.

Runs are found by a tag before they are made, and points carry the time at which they were measured,
so MLflow takes one that is sent twice for the same point.
"""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.folder import MLFLOW_NOTE, RunFolder, read_json, read_rows, write_json
from worldmodel.tracking import backend

_BATCH, _PARAMETER_BATCH = 900, 100  # what MLflow takes in one call
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its page for LLMs
_DESCRIPTION = (
    "An exploration. Model metrics are against simulator steps. Each child run is a reward that was adapted to, "
    "with its forecast and returns. After `worldmodel report`, the report is under Artifacts."
)


class MlflowSync:
    """`answered` is called whenever the store has done something."""

    def __init__(self, runs: Path, uri: str, experiment: str, answered: Callable[[], None]) -> None:
        self._runs, self._uri, self._answered = runs, backend.without_credentials(uri), answered
        self.client = backend.connect(uri, runs)
        with backend.store_lock(runs):
            if found := self.client.get_experiment_by_name(experiment):
                self._experiment = found.experiment_id
            else:
                # Left alone, a database store puts artifacts in the current folder.
                artifacts = None if uri.startswith(("http", "databricks")) else (runs / "mlflow-artifacts").as_uri()
                self._experiment = self.client.create_experiment(experiment, artifacts, _TRAINING_VIEW)

    def send(self, folder: RunFolder) -> None:
        with filelock.FileLock(folder.path / "mlflow.lock"):
            run_id = self._send_exploration(folder)
            for adaptation in AdaptationFolder.all_in(folder):
                self._send_adaptation(adaptation, run_id)

    def group(self, group: dict[str, str]) -> str:
        """The run that a comparison's runs are nested in."""
        with backend.store_lock(self._runs):
            return str(self._run(group["id"], group["name"], {}, {}).info.run_id)

    def _send_exploration(self, folder: RunFolder) -> str:
        manifest = folder.manifest
        tags = {"run_folder": str(folder.path), "mlflow.note.content": _DESCRIPTION}
        if "group" in manifest:
            tags["mlflow.parentRunId"] = self.group(manifest["group"])
        parameters = {name: manifest[name] for name in ("env", "preset")} | manifest["config"]
        parameters |= {f"version.{name}": version for name, version in manifest["versions"].items()}
        run = self._run(manifest["id"], folder.path.name, tags, parameters)
        run_id, there = str(run.info.run_id), run.data.tags
        self._note(folder.path, {"run_id": run_id})

        if rows := [row for row in folder.read_metrics() if row["steps"] > int(there.get("logged_steps", -1))]:
            self._log(run_id, rows)
            self.client.set_tag(run_id, "logged_steps", rows[-1]["steps"])
        if there.get("budget") != str(manifest["config"]["steps"]):
            self.client.set_tag(run_id, "budget", manifest["config"]["steps"])
        made = folder.report.exists() and str(datetime.fromtimestamp(folder.report.stat().st_mtime, UTC))
        if made and there.get("report_made") != made:
            self.client.log_artifact(run_id, str(folder.report))
            self.client.set_tag(run_id, "report_made", made)
        if manifest["status"] == "RUNNING" != run.info.status:
            self.client.update_run(run_id, "RUNNING")
        elif manifest["status"] != run.info.status:
            self.client.set_terminated(run_id, manifest["status"])
        return run_id

    def _send_adaptation(self, folder: AdaptationFolder, parent: str) -> None:
        record, note = folder.record, folder.path / MLFLOW_NOTE
        sent = {"parent": parent, "evaluations": len(record["evaluations"])}
        if note.exists() and sent.items() <= read_json(note).items():
            return
        tags = {"mlflow.parentRunId": parent, "label": record["label"]}
        parameters = {name: record[name] for name in ("reward", "steps", "shots", "planner")} | record["settings"]
        run = self._run(record["id"], f"{record['reward']} ({record['label']})", tags, parameters)
        run_id, at = run.info.run_id, {"steps": record["steps"], "time": record["time"]}
        if run.info.status != "FINISHED":
            forecast = {f"forecast/{name}": value for name, value in record["forecast"].items()}
            self._log(run_id, [*(at | row for row in read_rows(folder.metrics)), at | forecast])
            self.client.log_text(run_id, record["source"], "reward.py")
            self.client.set_terminated(run_id)
        for evaluation in record["evaluations"][int(run.data.tags.get("evaluations", 0)) :]:
            name, (low, high), at["time"] = f"return/{evaluation['planner']}", evaluation["ci95"], evaluation["time"]
            episodes = [at | {"steps": i, f"{name}/episodes": each} for i, each in enumerate(evaluation["returns"])]
            self._log(
                run_id, [at | {name: evaluation["mean"], f"{name}/ci95_low": low, f"{name}/ci95_high": high}, *episodes]
            )
        self.client.set_tag(run_id, "evaluations", sent["evaluations"])
        self._note(folder.path, {"run_id": run_id} | sent)

    def _run(self, identity: str, name: str, tags: dict[str, Any], parameters: dict[str, Any]) -> Any:
        from mlflow.entities import Param

        # The id is read from a file, so it is reduced to hexadecimal digits before it enters a query.
        identity = f"{int(identity, 16):032x}"
        found = self.client.search_runs([self._experiment], f"tags.folder_id = '{identity}'")
        run = (
            found[0] if found else self.client.create_run(self._experiment, None, tags | {"folder_id": identity}, name)
        )
        self._answered()
        missing = [Param(key, str(value)) for key, value in parameters.items() if key not in run.data.params]
        for start in range(0, len(missing), _PARAMETER_BATCH):
            self.client.log_batch(run.info.run_id, params=missing[start : start + _PARAMETER_BATCH])
        return run

    def _log(self, run_id: str, rows: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(row["time"] * 1000), int(row["steps"]))
            for row in rows
            for name, value in row.items()
            if name not in ("steps", "time") and isinstance(value, int | float) and math.isfinite(value)
        ]
        for start in range(0, len(metrics), _BATCH):
            self.client.log_batch(run_id, metrics[start : start + _BATCH])
            self._answered()

    def _note(self, folder: Path, entries: dict[str, Any]) -> None:
        note, entries = folder / MLFLOW_NOTE, {"tracking_uri": self._uri} | entries
        if not note.exists() or read_json(note) != entries:
            write_json(note, entries)
