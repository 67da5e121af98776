"""What a comparison found: as figures, as JSON, in a notebook and in MLflow."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from worldmodel.comparison.jobs import Job, Result
from worldmodel.comparison.statistics import interquartile_mean, summarise
from worldmodel.evaluation.exploration_stats import random_stats
from worldmodel.report import figures
from worldmodel.report.tables import rows_table, table_rows
from worldmodel.runs.atomic import write_atomically
from worldmodel.runs.context import RunContext
from worldmodel.tracking.backend import tracking_uri, without_credentials
from worldmodel.tracking.background import BackgroundSync
from worldmodel.tracking.sync import MlflowSync

RECORD = "comparison.json"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. In a notebook it shows its tables and figures."""

    path: Path
    """The folder that holds the runs and the figures."""
    results: dict[str, Any]
    """What `--json` prints: for each environment, each explorer's results by seed and their summary."""

    @property
    def explorers(self) -> dict[str, Any]:
        """Each explorer's results in the first environment, by its name."""
        return dict(self.results["explorers"])

    def _repr_html_(self) -> str:
        parts = []
        for each in self.results["environments"].values():
            parts.append(rows_table(table_rows(each["explorers"])))
            parts += [f'<img src="{figures.as_uri(Path(figure).read_bytes())}">' for figure in each["figures"]]
        return "".join(parts)


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text.removeprefix("dmc/"))


def describe(env_name: str, results: dict[str, list[Result]], job: Job, folder: Path) -> dict[str, Any]:
    steps = max(each.stats.steps for own in results.values() for each in own)
    context = RunContext(job.out, job.env)
    random = results["random"][0].stats if "random" in results else random_stats(context, steps, job.coverage)
    explorers = {name: summarise(own, random) for name, own in results.items()}
    grid, coverage, solved = np.linspace(0, steps, 200), [], []
    episodes = np.arange(1 + max(len(each.stats.returns) for own in results.values() for each in own))
    for name, own in results.items():
        cells = np.stack([each.stats.coverage_at(grid) for each in own])
        coverage.append(figures.Line(name, grid, interquartile_mean(cells), *np.percentile(cells, [25, 75], axis=0)))
        firsts = [[each.stats.first_success or np.inf] for each in own]
        solved.append(figures.Line(name, episodes, (episodes >= firsts).mean(0)))
    charts = {
        "coverage": figures.panels({"Cells reached (interquartile mean and range)": coverage}, "Simulator steps"),
        "success": figures.panels({"Share of seeds that have succeeded": solved}, "Episodes"),
    }
    paths = [_save(folder, f"{env_name}-{name}", chart) for name, chart in charts.items()]
    return {"env": env_name, "explorers": explorers, "figures": paths}


def across_environments(found: dict[str, Any], folder: Path) -> str:
    """A figure of how each explorer's first success grows from one environment to the next."""
    points = defaultdict(list)
    for env_name, each in found.items():
        for name, explorer in each["explorers"].items():
            first = explorer["summary"]["first_success"]
            points[name].append((env_name, first["iqm"], *first["ci95"]))
    lines = [figures.Line(name, *zip(*own, strict=True)) for name, own in points.items()]
    chart = figures.panels({"Episodes to the first success, or else the budget": lines}, "", log=True)
    return _save(folder, "first-success", chart)


def _save(folder: Path, name: str, chart: bytes) -> str:
    write_atomically(path := folder / file_name(f"{name}.png"), chart)
    return str(path)


def log(folder: Path, group: dict[str, str], found: dict[str, Any]) -> dict[str, str | None]:
    """The runs of each environment are nested in one run of its experiment, which gets the results."""
    run_ids = []
    for env_name, each in found.items():

        def deliver(sync: MlflowSync, files: tuple[str, ...] = (*each["figures"], str(folder / RECORD))) -> None:
            run_id = sync.group(group)
            for file in files:
                sync.client.log_artifact(run_id, file)
            sync.client.set_terminated(run_id)
            run_ids.append(run_id)

        with BackgroundSync(folder, env_name.__str__, deliver):
            pass
    return {"tracking_uri": without_credentials(tracking_uri(folder)), "run_id": run_ids[0] if run_ids else None}
