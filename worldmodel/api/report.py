"""Gather what a run's report shows."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tasks.coverage import CellOf
from tasks.errors import UserError
from tasks.spaces.observations import ImageSpec, Spaces
from worldmodel.adaptation.identity import built_in_reward, data_of
from worldmodel.api.policy import Policy
from worldmodel.evaluation.exploration_stats import (
    RANDOM_STEPS,
    ExplorationStats,
    audit,
    exploration_stats,
    random_stats,
)
from worldmodel.evaluation.open_loop import open_loop
from worldmodel.progress import track
from worldmodel.report import figures, html
from worldmodel.report.figures import Line
from worldmodel.report.video import Video
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.atomic import write_atomically
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import read_json, reading, versions, write_json
from worldmodel.runs.summary import by_environment, summarise
from worldmodel.tracking.background import sync_now
from worldmodel.training.offline import load_model

_EPISODES_PREDICTED, _VALUES_SHOWN, _IMAGE_SIDE = 8, 6, 192
_CURVES = {
    "bonus/mean": "Disagreement, or bonus",
    "model/reconstruction": "Reconstruction error",
    "model/prediction": "One-step prediction error",
    "model/kl": "KL of the prior",
    "ensemble/loss": "Ensemble error",
    "q/loss": "Q-learning error",
    "recorded_return": "The environment's own return",
}


def write_report(context: RunContext, cell: CellOf | None) -> Path:
    folder, steps = context.folder, context.steps(None)
    rows, adaptations = folder.read_metrics(), AdaptationFolder.readable_in(folder)[0]
    newest = _newest(adaptations)
    curves = {
        title: [Line("", *zip(*points, strict=True))]
        for name, title in _CURVES.items()
        if (points := [(row["steps"], row[name]) for row in rows if name in row])
    }
    has_model = context.config.has_world_model or (folder.adaptations / f"model-{steps}.safetensors").exists()
    page = html.render(
        name=folder.path.name,
        run=summarise(folder),
        policies=[_policy(context, each) for each in track(newest, "Filming", len(newest))],
        coverage=_coverage(context, steps, cell, rows),
        budgets=_budgets(adaptations),
        curves=figures.panels(curves, "Simulator steps") if curves else None,
        prediction=_prediction(context) if has_model else None,
        time=_time(rows),
    )
    write_atomically(folder.report, page.encode())
    sync_now(folder)
    return folder.report


def _newest(adaptations: list[AdaptationFolder]) -> list[AdaptationFolder]:
    """For each reward, the policy with the most exploration. Closures with one text are told apart by their values."""
    kinds: dict[Any, dict[str, AdaptationFolder]] = {}
    most: dict[Any, Any] = {}
    data = {each: (steps, sample or math.inf) for each in adaptations for steps, sample in [data_of(each.record)]}
    for folder in sorted(adaptations, key=data.__getitem__):
        kind = tuple(str(folder.record[name]) for name in ("reward", "source", "shots", "ending", "goals", "avoid"))
        if most.get(kind) != data[folder]:  # fingerprints can be compared only on the same episodes
            kinds[kind], most[kind] = {}, data[folder]
        kinds[kind][str(folder.record["fingerprint"])] = folder
    return [folder for alike in kinds.values() for folder in alike.values()]


def _policy(context: RunContext, folder: AdaptationFolder) -> dict[str, Any]:
    record, reward = folder.record, built_in_reward(context, folder)  # for its start states
    newest = {(each.get("env"), each["planner"]): each for each in record["evaluations"]}
    shown = record | by_environment(newest.values())
    shown["trajectories"] = _trajectories(context.folder.spaces, folder, shown["evaluations"])
    try:
        saved = folder.path / f"video-{record['planner']}.gif"
        video = (
            Video(saved.read_bytes()) if saved.exists() else Policy.stored(context, folder, reward, None, {}).video()
        )
        return shown | {"video": video.uri}
    except UserError as error:
        return shown | {"video": None, "no_video": str(error)}


def _trajectories(spaces: Spaces, folder: AdaptationFolder, evaluations: list[dict[str, Any]]) -> bytes | None:
    """The reward and some observed values along the first episodes of the newest evaluation."""
    name = max(evaluations, key=lambda each: each["time"]).get("trajectories_file") if evaluations else None
    if not (name and (path := folder.path / Path(name).name).exists()):
        return None
    with reading(path), np.load(path) as file:
        episode, series, seen = file["episode"], {"Reward": file["reward"]}, file["next_observation"]
    series |= {spaces.name_of(index): seen[:, (~spaces.is_pixel[:index]).sum()] for index in _shown_values(spaces)[:2]}
    rows = [episode == number for number in range(min(episode.max() + 1, _EPISODES_PREDICTED))]
    charts = {name: [Line("", np.arange(at.sum()), values[at]) for at in rows] for name, values in series.items()}
    return figures.panels(charts, "Actions")


def _shown_values(spaces: Spaces) -> list[int]:
    indices = np.flatnonzero(~spaces.is_pixel & ~spaces.is_goal)
    return list(indices[:: -(-len(indices) // _VALUES_SHOWN) or 1])


def _coverage(context: RunContext, steps: int, cell: CellOf | None, rows: list[dict[str, float]]) -> dict[str, Any]:
    found = exploration_stats(context, cell)
    all_stats, shown = {context.config.explorer: found}, dict[str, Any](cells=len(found.visits))
    try:
        all_stats["random policy"] = random = _random_policy(context, steps, cell)
        shown |= {"random_steps": random.steps, "random_cells": len(random.visits), "audit": audit(found, random, rows)}
        shown["cells_then"] = int(found.coverage_at(random.steps))
    except UserError as error:
        shown["no_random"] = str(error)
    grids = {name: np.linspace(0, each.steps, 200) for name, each in all_stats.items()}
    lines = [Line(name, grids[name], each.coverage_at(grids[name])) for name, each in all_stats.items()]
    return shown | {"figure": figures.panels({"Cells reached": lines}, "Simulator steps")}


def _random_policy(context: RunContext, steps: int, cell: CellOf | None) -> ExplorationStats:
    """Most of a report's time. It is kept for the next, unless the user's code, which may change, has a part in it."""
    if cell or not context.environment().builtin:
        return random_stats(context, steps, cell)
    path = context.folder.report.with_name("random-policy.json")
    key = [context.folder.manifest["id"], min(steps, RANDOM_STEPS), versions()]
    with suppress(UserError, KeyError, TypeError):
        if (kept := read_json(path))["key"] == key:
            return ExplorationStats(**kept["stats"] | {"visits": np.array(kept["stats"]["visits"])})
    found = random_stats(context, steps)
    write_json(path, {"key": key, "stats": vars(found) | {"visits": found.visits.tolist()}})
    return found


def _budgets(adaptations: list[AdaptationFolder]) -> bytes | None:
    points: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for record in (each.record for each in adaptations if not each.record["shots"]):
        for each in by_environment(record["evaluations"])["evaluations"]:
            points[f"{record['reward']} ({each['planner']})"][record["steps"]] = each["mean"], *each["ci95"]
    lines = {
        name: [Line("", sorted(by_steps), *zip(*map(by_steps.get, sorted(by_steps)), strict=True))]
        for name, by_steps in points.items()
        if len(by_steps) > 1
    }
    return figures.panels(lines, "Exploration steps") if lines else None


def _prediction(context: RunContext) -> dict[str, Any]:
    store, model = context.folder.episodes(), load_model(context)[1]
    result = open_loop(model, list(store.read(without=["snapshots"], start=max(len(store) - _EPISODES_PREDICTED, 0))))
    ahead, spaces = np.arange(1, len(result.error) + 1), model.spaces
    errors = [Line("model", ahead, result.error), Line("predicting no change", ahead, result.unchanged_error)]
    series = {"truth": result.truth, "predicted": result.predicted}
    values = {
        spaces.name_of(index): [Line(name, ahead, each[:, index]) for name, each in series.items()]
        for index in _shown_values(spaces)
    }
    return {
        "error": figures.panels({"Error, in standard deviations": errors}, "Actions ahead"),
        "values": figures.panels(values, "Actions ahead") if values else None,
        "videos": [_side_by_side(each, result.truth, result.predicted).uri for each in spaces.images],
    }


def _side_by_side(image: ImageSpec, *sequences: np.ndarray) -> Video:
    """Show the newest of stacked frames, and the first three of many channels."""
    frames = [each[:, image.indices].reshape(-1, *image[1:]) for each in sequences]
    planar = image.before == 3 and image.after == 1
    frames = [each[..., 0].transpose(0, 2, 3, 1) if planar else each[:, -1] for each in frames]
    joined = np.concatenate(frames, 2).clip(0, 255).astype(np.uint8)
    joined = joined[..., :3] if joined.shape[-1] >= 3 else joined[..., [0, 0, 0]]
    zoom = max(_IMAGE_SIDE // image.height, 1)
    return Video.of(list(joined.repeat(zoom, 1).repeat(zoom, 2)), seconds=0.12)


def _time(rows: list[dict[str, float]]) -> dict[str, float]:
    """Seconds of exploring, by what they went on."""
    spent: defaultdict[str, float] = defaultdict(float)
    for before, row in zip([0, *(row["steps"] for row in rows)], rows, strict=False):
        seconds = (row["steps"] - before) / row["speed/steps_per_second"]
        shares = {name.removeprefix("time/"): share for name, share in row.items() if name.startswith("time/")}
        shares["saving and the rest" if shares else "exploring"] = 1 - sum(shares.values())
        for name, share in shares.items():
            spent[name] += seconds * share
    return dict(spent)
