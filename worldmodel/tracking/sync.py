"""Bring MLflow up to date with a run folder. It may be broken off anywhere, and done again.

Runs are found by a tag before they are made, and points carry the time at which they were measured,
so MLflow takes one that is sent twice for the same point.
"""

import math
import os
import platform
import re
import statistics
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock

from tasks.errors import UserError
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.folder import MLFLOW_NOTE, RunFolder, read_mlflow_note, read_rows, write_json
from worldmodel.tracking import backend

_BATCH, _PARAMETER_BATCH = 900, 100  # what MLflow takes in one call
_LONGEST_KEY = 100
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its page for LLMs
_DESCRIPTION = (
    "An exploration. Model metrics are against simulator steps. Each child run is a reward that was adapted to, "
    "with its forecast and returns. After `worldmodel report`, the report is under Artifacts."
)


class MlflowSync:
    """Sends run folders to one MLflow experiment. `answered` is called whenever the store has done something."""

    def __init__(self, runs: Path, uri: str, experiment: str, answered: Callable[[], None]) -> None:
        self._runs, self._uri, self._answered = runs, backend.without_credentials(uri), answered
        self.client = backend.connect(uri, runs)
        with backend.store_lock(runs):
            self._experiment = self._open_experiment(experiment, uri)

    def send(self, folder: RunFolder) -> None:
        """Send what is new. If a file is damaged, everything else is sent before the error names it."""
        with filelock.FileLock(folder.path / "mlflow.lock"):
            run_id = self._send_exploration(folder)
            adaptations, problems = AdaptationFolder.readable_in(folder)
            for adaptation in adaptations:
                try:
                    self._send_adaptation(adaptation, run_id)
                except UserError as error:
                    problems.append(str(error))
        if problems:
            raise UserError(problems[0])

    def group(self, group: dict[str, str]) -> str:
        """The run that a comparison's runs are nested in."""
        with backend.store_lock(self._runs):
            return str(self._folder_run(group["id"], self._runs, group["name"], {}).info.run_id)

    def _open_experiment(self, default: str, uri: str) -> str:
        name, number = os.environ.get("MLFLOW_EXPERIMENT_NAME"), os.environ.get("MLFLOW_EXPERIMENT_ID")
        if number and not name:
            found: Any = self.client.get_experiment(number)
        else:
            found = self.client.get_experiment_by_name(name or default)
        if not found:
            return str(self.client.create_experiment(name or default, backend.artifact_location(uri), _TRAINING_VIEW))
        if found.lifecycle_stage != "active":
            raise UserError(
                f"its experiment {found.name!r} was deleted. Restore that with `mlflow experiments restore`, or set "
                "MLFLOW_EXPERIMENT_NAME to another name"
            )
        return str(found.experiment_id)

    def _send_exploration(self, folder: RunFolder) -> str:
        manifest = folder.manifest
        tags = {"mlflow.note.content": _DESCRIPTION}
        if "group" in manifest:
            tags["mlflow.parentRunId"] = self.group(manifest["group"])
        parameters = {name: manifest[name] for name in ("env", "preset")} | manifest["config"]
        parameters |= {f"version.{name}": version for name, version in manifest["versions"].items()}
        run = self._folder_run(manifest["id"], folder.path, folder.path.name, tags)
        self._log_parameters(run, parameters)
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
        record = folder.record
        sent = {"parent": parent, "evaluations": len(record["evaluations"])}
        if sent.items() <= read_mlflow_note(folder.path).items():
            return
        tags = {"mlflow.parentRunId": parent, "label": record["label"]}
        parameters = {name: record[name] for name in ("reward", "steps", "shots", "tuned", "ending", "planner")}
        found = [run for run in self._find(record["id"]) if run.data.tags.get("mlflow.parentRunId") == parent]
        run = found[0] if found else self._create(record["id"], f"{record['reward']} ({record['label']})", tags)
        self._log_parameters(run, parameters | record["settings"])
        run_id, at = run.info.run_id, {"steps": record["steps"], "time": record["time"]}
        if run.info.status != "FINISHED":
            forecast = {f"forecast/{name}": value for name, value in record["forecast"].items()}
            self._log(run_id, [*(at | row for row in read_rows(folder.metrics)), at | forecast])
            self.client.log_text(run_id, record["source"], "reward.py")
            self.client.set_terminated(run_id)
        for evaluation in record["evaluations"][int(run.data.tags.get("evaluations", 0)) :]:
            self._log(run_id, _evaluation_rows(evaluation, record["steps"]))
            if (name := evaluation.get("trajectories_file")) and (file := folder.path / Path(name).name).is_file():
                self.client.log_artifact(run_id, str(file))
        self.client.set_tag(run_id, "evaluations", sent["evaluations"])
        self._note(folder.path, {"run_id": run_id} | sent)

    def _folder_run(self, identity: str, path: Path, name: str, tags: dict[str, Any]) -> Any:
        """A copy of a folder has the id of its original, and gets a run of its own. A moved folder keeps its run."""
        location, found = {"run_folder": str(path), "host": platform.node()}, self._find(identity)
        for run in found:
            if run.data.tags.get("run_folder", str(path)) == str(path):
                return run
        noted = read_mlflow_note(path).get("run_id")
        for run in found:
            there = location | run.data.tags
            is_gone = there["host"] == location["host"] and not Path(there["run_folder"]).exists()
            if is_gone and noted in (None, run.info.run_id):
                self.client.update_run(run.info.run_id, name=name)
                self.client.set_tag(run.info.run_id, "run_folder", str(path))
                return run
        return self._create(identity, name, tags | location)

    def _find(self, identity: str) -> list[Any]:
        found = self.client.search_runs([self._experiment], f"tags.folder_id = '{_hexadecimal(identity)}'")
        self._answered()
        return list(found)

    def _create(self, identity: str, name: str, tags: dict[str, Any]) -> Any:
        return self.client.create_run(self._experiment, None, tags | {"folder_id": _hexadecimal(identity)}, name)

    def _log_parameters(self, run: Any, parameters: dict[str, Any]) -> None:
        from mlflow.entities import Param

        missing = [Param(key, str(value)) for key, value in parameters.items() if key not in run.data.params]
        for start in range(0, len(missing), _PARAMETER_BATCH):
            self.client.log_batch(run.info.run_id, params=missing[start : start + _PARAMETER_BATCH])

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
        entries = {"tracking_uri": self._uri} | entries
        if read_mlflow_note(folder) != entries:
            write_json(folder / MLFLOW_NOTE, entries)


def _evaluation_rows(evaluation: dict[str, Any], steps: int) -> list[dict[str, Any]]:
    """A result from another environment than the explored one has names of its own, and never replaces `return/`."""
    prefix = f"other_env/{_as_key(evaluation['env'])}/" if evaluation.get("env") else ""
    planner, at = evaluation["planner"], {"steps": steps, "time": evaluation["time"]}
    name, (low, high) = f"{prefix}return/{planner}", evaluation["ci95"]
    row = at | {name: evaluation["mean"], f"{name}/ci95_low": low, f"{name}/ci95_high": high}
    if lengths := evaluation.get("lengths"):
        row[f"{prefix}length/{planner}"] = sum(lengths) / len(lengths)
    row[f"{prefix}terminated/{planner}"] = evaluation.get("terminated")
    for kind in ("success", "violation"):
        if interval := evaluation.get(f"{kind}_ci95"):
            key = f"{prefix}{kind}_rate/{planner}"
            row |= {key: evaluation[f"{kind}_rate"], f"{key}/ci95_low": interval[0], f"{key}/ci95_high": interval[1]}
    for measure, values in evaluation.get("measures", {}).items():
        row[f"{prefix}median/{_as_key(measure)}/{planner}"] = statistics.median(values)
    return [row, *(at | {"steps": i, f"{name}/episodes": each} for i, each in enumerate(evaluation["returns"]))]


def _as_key(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[:_LONGEST_KEY] or "_"


def _hexadecimal(identity: str) -> str:
    """An id is read from a file, so it is reduced to digits before it enters a query."""
    return f"{int(identity, 16):032x}"
