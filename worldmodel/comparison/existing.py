"""`compare`, for runs that are already explored."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tasks.coverage import CellOf
from tasks.envs.registry import Factory
from tasks.errors import UserError
from tasks.rewards.base import RewardLike
from worldmodel.api.run import Run
from worldmodel.comparison.executors import measure
from worldmodel.comparison.results import describe
from worldmodel.runs.adaptations import names_apart
from worldmodel.runs.folder import MANIFEST


def split_runs(given: list[Any]) -> tuple[list[Path], str | Factory | None]:
    """The runs among what `compare` was given. Beside them may stand their environment, if it is the user's own."""
    paths: list[Any] = [each.path if isinstance(each, Run) else each for each in given]
    runs = [each for each in paths if isinstance(each, str | Path) and (Path(each).expanduser() / MANIFEST).is_file()]
    others = [each for each in paths if each not in runs] + [e.context.given_env for e in given if isinstance(e, Run)]
    others = list(dict.fromkeys(each for each in others if each is not None))
    if runs and len(others) > 1:
        raise UserError(f"Beside runs, compare takes only their one environment, and not {others[0]} and {others[1]}.")
    return [Path(each) for each in runs], others[0] if others else None


def describe_runs(
    paths: Sequence[Path],
    env: str | Factory | None,
    rewards: list[RewardLike],
    cell: CellOf | None,
    compute: dict[str, Any],
    folder: Path,
) -> dict[str, Any]:
    """By environment. Runs that differ in nothing but their seed count as one entry's seeds."""
    runs = [Run(path, env) for path in paths]
    if len({run.path for run in runs}) < len(runs):
        raise UserError("Name each run only once.")
    alike: defaultdict[str, defaultdict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        run.context.steps(None)
        run.context.environment()
        about = [run.context.folder.manifest.get(name) for name in ("env_kwargs", "start_from", "toward")]
        alike[run.context.env_name][repr([run.config.override({"seed": 0}), about])].append(run)
    found = {}
    for env_name, groups in alike.items():
        explorers = [each[0].config.explorer for each in groups.values()]
        names = explorers if len(set(explorers)) == len(explorers) else [each[0].path.name for each in groups.values()]
        results = {
            name: [measure(run, rewards, cell, compute) for run in group]
            for name, group in zip(names_apart(names), groups.values(), strict=True)
        }
        found[env_name] = describe(env_name, results, next(iter(groups.values()))[0].context, cell, folder)
        for entry, group in zip(found[env_name]["explorers"].values(), groups.values(), strict=True):
            entry["runs"] = [str(run.path) for run in group]
    return found
