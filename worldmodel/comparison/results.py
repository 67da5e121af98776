"""What a comparison found, as JSON, as figures and in MLflow.

Results over seeds are interquartile means with bootstrap intervals (Agarwal et al. 2021).
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tasks.coverage import CellOf
from worldmodel.evaluation.exploration_stats import ExplorationStats, audit, random_stats
from worldmodel.evaluation.returns import bootstrap_interval
from worldmodel.report import figures
from worldmodel.report.tables import rows_table, table_rows
from worldmodel.runs.atomic import write_atomically
from worldmodel.runs.context import RunContext
from worldmodel.tracking.backend import tracking_uri, without_credentials
from worldmodel.tracking.background import BackgroundSync
from worldmodel.tracking.sync import MlflowSync

RECORD = "comparison.json"


class Result(NamedTuple):
    stats: ExplorationStats
    curves: list[dict[str, float]]
    returns: dict[str, float]
    """The mean return of the policy that was adapted to each reward."""
    label: str | None

    @property
    def final_return(self) -> float:
        """The mean of the environment's own return over the last tenth of the episodes."""
        return statistics.fmean(self.stats.returns[-max(len(self.stats.returns) // 10, 1) :])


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


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    from scipy import stats  # slow to import

    return stats.trim_mean(values, 0.25, axis=axis)


def spread(values: Sequence[float]) -> dict[str, Any]:
    return {"iqm": float(interquartile_mean(values)), "ci95": bootstrap_interval(values, interquartile_mean)}


def censored(values: Sequence[int | None], budgets: Sequence[int]) -> dict[str, Any]:
    """A seed that never succeeded counts as its whole budget, which makes the figures lower bounds."""
    solved = sum(value is not None for value in values)
    filled = [budget if value is None else value for value, budget in zip(values, budgets, strict=True)]
    lower_bound = len(values) - solved > len(values) // 4
    return spread(filled) | {"solved": solved, "seeds": len(values), "lower_bound": lower_bound}


def summarise(results: Sequence[Result], random: ExplorationStats) -> dict[str, Any]:
    """One explorer's figures: lists by seed, their `summary`, and the `audit`."""
    all_stats = [result.stats for result in results]
    by_seed: dict[str, Any] = {
        "first_success": [each.first_success for each in all_stats],
        "steps_to_success": [each.steps_to_success for each in all_stats],
        "steps": [each.steps for each in all_stats],
        "episodes": [len(each.returns) for each in all_stats],
        "coverage": [len(each.visits) for each in all_stats],
        "final_return": [each.final_return if np.isfinite(each.final_return) else None for each in results],
    }
    if all_stats[0].tv_share is not None:
        by_seed["tv_share"] = [each.tv_share for each in all_stats]
    rewards = {name: [each.returns[name] for each in results] for name in results[0].returns}
    measured = [name for name in ("coverage", "final_return", "tv_share") if None not in by_seed.get(name, [None])]
    summary = {name: spread(by_seed[name]) for name in measured}
    summary["first_success"] = censored(by_seed["first_success"], by_seed["episodes"])
    summary["steps_to_success"] = censored(by_seed["steps_to_success"], by_seed["steps"])
    summary["rewards"] = {name: spread(values) for name, values in rewards.items()}
    audits = [audit(each.stats, random, each.curves) for each in results]
    answers = {name: _typical([each[name] for each in audits]) for name in audits[0]}
    return by_seed | {"rewards": rewards, "label": results[0].label, "summary": summary, "audit": answers}


def _typical(answers: list[Any]) -> Any:
    given = [answer for answer in answers if answer is not None]
    return statistics.median_high(given) if given else None


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text.removeprefix("dmc/"))


def describe(
    env_name: str, results: dict[str, list[Result]], run: RunContext, cell: CellOf | None, folder: Path
) -> dict[str, Any]:
    steps = max(each.stats.steps for own in results.values() for each in own)
    random = results["random"][0].stats if "random" in results else random_stats(run, steps, cell)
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

    def deliver(files: list[str], sync: MlflowSync) -> None:
        run_id = sync.group(group)
        for file in (*files, str(folder / RECORD)):
            sync.client.log_artifact(run_id, file)
        sync.client.set_terminated(run_id)
        run_ids.append(run_id)

    for env_name, each in found.items():
        with BackgroundSync(folder, env_name.__str__, partial(deliver, each["figures"])):
            pass
    return {"tracking_uri": without_credentials(tracking_uri(folder)), "run_id": run_ids[0] if run_ids else None}
