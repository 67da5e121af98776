"""`compare`: explorers × seeds, in one environment or several."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planners import registry
from tasks.coverage import CellOf
from tasks.envs.registry import Factory, checked_kwargs, resolve
from tasks.errors import RunError, UserError
from tasks.rewards import base as task_rewards
from tasks.rewards.base import RewardLike
from tasks.user_code import load_object
from tasks.workers import available_cores
from worldmodel.comparison import executors
from worldmodel.comparison.jobs import Job, Result
from worldmodel.comparison.results import RECORD, Comparison, across_environments, describe, file_name, log
from worldmodel.core.config_types import checked_count
from worldmodel.progress import track
from worldmodel.runs.folder import MANIFEST, read_json, write_json
from worldmodel.runs.overrides import gather


def compare(
    env: str | Factory | Sequence[str | Factory],
    *,
    explorers: str | Sequence[Any],
    out: str | Path,
    seeds: int | str = 3,
    reward: RewardLike | Sequence[RewardLike] = (),
    coverage: CellOf | str | None = None,
    jobs: int | str | None = None,
    ray: str | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    env_kwargs: Mapping[str, Any] | str | None = None,
    **settings: Any,
) -> Comparison:
    """Explore with each explorer and seed, `jobs` at a time or on the Ray cluster at `ray`. The same call resumes.

    Each run is then adapted to every `reward`. `coverage` replaces the grid: it maps an observation to its cell.
    """
    folder, given = Path(out).expanduser().resolve(), gather(config, settings)
    if (folder / MANIFEST).exists() or folder.is_file():
        raise UserError(f"{folder} is a run or a file. Give --out a folder for the comparison's runs.")
    first = checked_count("seed", given.pop("seed", 0))
    numbers = range(first, first + checked_count("seeds", seeds, least=1))
    envs = _by_name(env, lambda each: resolve(each, checked_kwargs(env_kwargs)).name, "environment")
    named = _by_name(explorers.split(",") if isinstance(explorers, str) else explorers, _explorer_name, "explorer")
    processes = min(
        len(envs) * len(named) * len(numbers), available_cores() if jobs is None else checked_count("jobs", jobs, 1)
    )
    if processes > 1 or ray:
        given = {"compute.threads": 1, "compute.workers": 0} | given
    record = read_json(folder / RECORD) if (folder / RECORD).exists() else {"id": uuid.uuid4().hex}
    rewards, group = _listed(reward), {"id": record["id"], "name": f"compare {folder.name}"}
    cell = load_object(coverage) if isinstance(coverage, str) else coverage
    work = {
        (env_name, name, seed): Job(
            each,
            env_kwargs,
            folder / file_name(f"{env_name}-{name}-{seed}"),
            preset,
            given | {"explorer": explorer, "seed": seed},
            rewards,
            cell,
            group,
        )
        for env_name, each in envs.items()
        for name, explorer in named.items()
        for seed in numbers
    }
    on_gpu = _check(work, first)
    write_json(folder / RECORD, record)

    results, found = _do_all(work, processes, ray, on_gpu), {}
    for env_name in envs:
        own = {name: [results[env_name, name, seed] for seed in numbers] for name in named}
        found[env_name] = describe(env_name, own, work[env_name, next(iter(named)), first], folder)
    leading = next(iter(found.values()))
    if len(found) > 1:
        leading["figures"].append(across_environments(found, folder))
    summary = leading | {"path": str(folder), "seeds": list(numbers), "environments": found}
    write_json(folder / RECORD, summary | {"id": record["id"]})
    return Comparison(folder, summary | {"mlflow": log(folder, group, found)})


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _explorer_name(explorer: Any) -> str:
    return registry.find(explorer)[0].removeprefix("python:")


def _by_name(given: Any, name_of: Any, kind: str) -> dict[str, Any]:
    items = [each.strip() if isinstance(each, str) else each for each in _listed(given)]
    named = {name_of(each): each for each in items}
    if not named or len(named) < len(items):
        raise UserError(f"Name at least one {kind}, and none twice.")
    return named


def _check(work: dict[tuple[str, str, int], Job], seed: int) -> bool:
    """Refuse what cannot work before anything starts. Returns whether a job would use a GPU."""
    specs = [job.prepare()[0] for key, job in work.items() if key[2] == seed]
    for spec in specs:
        for reward in next(iter(work.values())).rewards:
            task_rewards.resolve(reward, spec.environment.name)
    return any(
        each.config.compute.resolve_device().type == "cuda" and each.config.learner == "imagination" for each in specs
    )


def _do_all(work: dict[Any, Job], processes: int, ray: str | None, on_gpu: bool) -> dict[Any, Result]:
    keys, jobs = list(work), list(work.values())
    done = (
        executors.on_ray(jobs, ray, on_gpu)
        if ray
        else executors.in_processes(jobs, processes)
        if processes > 1
        else executors.here(jobs)
    )
    results = dict(track(done, "Comparing", len(jobs)) if ray or processes > 1 else done)
    if failed := {number: each for number, each in results.items() if isinstance(each, Exception)}:
        number, error = next(iter(failed.items()))
        kind = UserError if isinstance(error, UserError) else RunError
        raise kind(
            f"{len(failed)} of {len(jobs)} runs failed, and the others are kept. {jobs[number].out.name}: {error}"
        )
    return {keys[number]: each for number, each in results.items() if isinstance(each, Result)}
