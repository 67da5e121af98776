"""`compare`: explorers × seeds, in one environment or several."""

import uuid
from collections.abc import Mapping, Sequence
from itertools import product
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
from worldmodel.adaptation.task import split_name
from worldmodel.api.run import Run
from worldmodel.comparison import executors
from worldmodel.comparison.executors import Job
from worldmodel.comparison.existing import describe_runs, split_runs
from worldmodel.comparison.results import RECORD, Comparison, Result, across_environments, describe, file_name, log
from worldmodel.core.config_types import checked_count
from worldmodel.exploration.prepare import prepare
from worldmodel.exploration.spec import preset_for
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import MANIFEST, RunFolder, read_json, write_json
from worldmodel.runs.overrides import gather, without_compute

_SEEDS = 3
Key = tuple[str, str, int]
"""A job's environment, explorer and seed."""


def compare(
    env: str | Path | Run | Factory | Sequence[str | Path | Run | Factory],
    *,
    explorers: str | Sequence[Any] | None = None,
    out: str | Path,
    seeds: int | str | None = None,
    reward: RewardLike | Sequence[RewardLike] = (),
    coverage: CellOf | str | None = None,
    jobs: int | str | None = None,
    ray: str | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    env_kwargs: Mapping[str, Any] | str | None = None,
    **settings: Any,
) -> Comparison:
    """Explore each environment with each explorer and seed, and compare the runs. The same call again resumes.

    The runs are stored in the folder `out`. They run `jobs` at a time on this machine, or on the Ray cluster at the
    address `ray`. Each run is then adapted to every `reward`. `coverage` replaces the default grid with a function
    from an observation to its cell. The other arguments are those of `explore`. By default there are three seeds, and
    the default explorer.

    Given runs or their folders in place of environments, it compares those and explores nothing.
    """
    folder, given = Path(out).expanduser().resolve(), gather(config, settings)
    if (folder / MANIFEST).exists() or folder.is_file():
        raise UserError(f"{folder} is a run or a file. Give --out a folder for the comparison's runs.")
    rewards, cell = _listed(reward), load_object(coverage) if isinstance(coverage, str) else coverage
    if (existing := split_runs(_listed(env)))[0]:
        options: dict[str, Any] = {"explorers": explorers, "seeds": seeds, "jobs": jobs, "ray": ray, "preset": preset}
        options |= {"env_kwargs": env_kwargs} | without_compute(given)
        for name in (name for name, value in options.items() if value is not None):
            raise UserError(f"{name} would have no effect, because these runs are already explored. Leave it out.")
        write_json(folder / RECORD, record := _open_record(folder))
        return _finish(folder, record, describe_runs(*existing, rewards, cell, given, folder), None)
    first = checked_count("seed", given.pop("seed", 0))
    numbers = range(first, first + checked_count("seeds", _SEEDS if seeds is None else seeds, least=1))
    envs = _by_name(env, lambda each: resolve(each, checked_kwargs(env_kwargs)).name, "environment")
    explorers = Config().explorer if explorers is None else explorers
    explorers = explorers.split(",") if isinstance(explorers, str) else explorers
    named = _by_name(explorers, lambda each: registry.find(each)[0].removeprefix("python:"), "explorer")
    most = available_cores() if jobs is None else checked_count("jobs", jobs, least=1)
    processes = min(len(envs) * len(named) * len(numbers), most)
    if jobs is None and "collect.envs" in given and not all(resolve(each).builtin for each in envs.values()):
        processes = 1  # the user has said how many instances of their own environment may be open
    if processes > 1 or ray:
        given = {"compute.threads": 1, "compute.workers": 0} | given
    record = _open_record(folder)
    # The preset is chosen once, here, so that nodes with other hardware do not each take their own.
    preset = record["preset"] = preset or record.get("preset") or _stored_preset(folder) or preset_for(given)
    group = _group(folder, record)
    work = {}
    for env_name, name, seed in product(envs, named, numbers):
        run, chosen = folder / file_name(f"{env_name}-{name}-{seed}"), given | {"explorer": named[name], "seed": seed}
        work[env_name, name, seed] = Job(envs[env_name], env_kwargs, run, preset, chosen, rewards, cell, group)
    work, on_gpu = _checked(work, first)
    if ray and not on_gpu:
        work = {key: job._replace(settings=job.settings | {"compute.device": "cpu"}) for key, job in work.items()}
    write_json(folder / RECORD, record)

    results, found = _do_all(work, processes, ray, on_gpu), {}
    for env_name in envs:
        own = {name: [results[env_name, name, seed] for seed in numbers] for name in named}
        job = work[env_name, next(iter(named)), first]
        found[env_name] = describe(env_name, own, RunContext(job.out, job.env), cell, folder)
    return _finish(folder, record, found, list(numbers))


def _group(folder: Path, record: dict[str, Any]) -> dict[str, str]:
    return {"id": record["id"], "name": f"compare {folder.name}"}


def _finish(folder: Path, record: dict[str, Any], found: dict[str, Any], seeds: list[int] | None) -> Comparison:
    leading = next(iter(found.values()))
    if len(found) > 1:
        leading["figures"].append(across_environments(found, folder))
    summary = leading | {"path": str(folder), "seeds": seeds, "environments": found}
    write_json(folder / RECORD, summary | {"id": record["id"], "preset": record.get("preset")})
    return Comparison(folder, summary | {"mlflow": log(folder, _group(folder, record), found)})


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _by_name(given: Any, name_of: Any, kind: str) -> dict[str, Any]:
    items = [each.strip() if isinstance(each, str) else each for each in _listed(given)]
    named = {name_of(each): each for each in items}
    if not named or len(named) < len(items):
        raise UserError(f"Name at least one {kind}, and none twice.")
    return named


def _open_record(folder: Path) -> dict[str, Any]:
    """The record of the comparison in `folder`, or a new one. Files of the user's are never written over."""
    if (folder / RECORD).exists():
        if "id" not in (record := read_json(folder / RECORD)):
            raise UserError(f"{folder / RECORD} is damaged, or is not a comparison's. Give --out a new folder.")
        return record
    for figure in (*folder.glob("*-coverage.png"), *folder.glob("*-success.png")):
        raise UserError(f"{figure} might be written over, and there is no {RECORD} to show that it is ours. Move it.")
    return {"id": uuid.uuid4().hex}


def _stored_preset(folder: Path) -> str | None:
    return next((RunFolder(file.parent).manifest["preset"] for file in folder.glob(f"*/{MANIFEST}")), None)


def _checked(work: dict[Key, Job], seed: int) -> tuple[dict[Key, Job], bool]:
    """Refuse what cannot work before anything starts. Returns the jobs, and whether any would use a GPU.

    A setting needs an effect on only one of the explorers, and the others' jobs go without it.
    """
    resolved = {key[:2]: job.resolve() for key, job in work.items() if key[2] == seed}
    used_by_none = set.intersection(*(set(each.unused) for each in resolved.values()))
    for pair, own in resolved.items():
        job, unused = work[*pair, seed], {name: reason for name, reason in own.unused.items() if name in used_by_none}
        spec = prepare(RunFolder(job.out), own._replace(unused=unused))[0]
        for reward in job.rewards:
            task_rewards.resolve(split_name(reward)[1], spec.environment.name)
    jobs = {
        key: job._replace(settings={n: v for n, v in job.settings.items() if n not in resolved[key[:2]].unused})
        for key, job in work.items()
    }
    configs = [each.config for each in resolved.values()]
    return jobs, any(each.compute.resolve_device().type == "cuda" and each.has_world_model for each in configs)


def _do_all(work: dict[Any, Job], processes: int, ray: str | None, on_gpu: bool) -> dict[Any, Result]:
    keys, jobs = list(work), list(work.values())
    if ray:
        results = dict(track(executors.on_ray(jobs, ray, on_gpu), "Comparing", len(jobs)))
    elif processes > 1:
        results = dict(track(executors.in_processes(jobs, processes, on_gpu), "Comparing", len(jobs)))
    else:
        results = dict(executors.here(jobs))
    if failed := {number: each for number, each in results.items() if isinstance(each, Exception)}:
        number, error = next(iter(failed.items()))
        kind = UserError if isinstance(error, UserError) else RunError
        raise kind(
            f"{len(failed)} of {len(jobs)} runs failed, and the others are kept. {jobs[number].out.name}: {error}"
        )
    return {keys[number]: each for number, each in results.items() if isinstance(each, Result)}
