"""`explore`: start or resume a run."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.envs.registry import Factory
from tasks.errors import RunError
from worldmodel.api.run import Run
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration import distributed
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.episode_log import budget_reached
from worldmodel.exploration.spec import choose, prepare
from worldmodel.exploration.train import train
from worldmodel.progress import say
from worldmodel.runs.folder import RunFolder, versions
from worldmodel.tracking.background import Tracker
from worldmodel.training.signals import Interrupted


def explore(
    env: str | Factory,
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    env_kwargs: Mapping[str, Any] | str | None = None,
    **settings: Any,
) -> Run:
    """Explore `env` with no reward, into the folder `out`. The same call again resumes.

    `env` is `dmc/domain[-task]`, a Gymnasium id, a MuJoCo model's file, or a function that makes an environment.
    `settings` (`steps=500_000`, `model={"units": 256}`) override the YAML file `config`, which overrides the preset.
    """
    folder = RunFolder(out)
    spec, entries, description = prepare(env, env_kwargs, folder, choose(folder, preset, config, settings))
    if node := distributed.node_rank(spec.config):
        if not _is_finished(spec) and (number := distributed.train_ranks(spec, node, None)):
            raise Interrupted(number)
    else:
        lead(spec, entries, description)
    return Run(out, env)


def lead(spec: ExplorationSpec, entries: dict[str, Any], description: str) -> None:
    """The first node's part: it alone writes the folder, and tracks."""
    folder, config = spec.folder, spec.config
    with folder.writing(), Tracker(folder) as tracker:
        if not folder.holds_run():
            about = {"id": uuid.uuid4().hex, "versions": versions(), "config": config.flat(), "status": "RUNNING"}
            folder.update_manifest(**about | entries)
        elif _is_finished(spec):
            folder.update_manifest(status="FINISHED")
            say(f"{folder.path} already has {folder.progress().steps:,} steps. A larger budget goes on from there.")
            return
        say(description)
        if config.learner == "imagination" and config.steps <= config.collect.prefill:
            say(f"Nothing is learned until after collect.prefill, {config.collect.prefill:,} steps.")
        folder.update_manifest(config=config.flat(), status="RUNNING")
        tracker.update()
        try:
            alone = config.devices * config.nodes == 1
            number = train(spec, DistributedContext(), tracker) if alone else distributed.train_ranks(spec, 0, tracker)
        except Exception as error:
            with suppress(RunError):  # the disk may be what failed
                folder.update_manifest(status="FAILED")
            if isinstance(error, RunError) and folder.checkpoint.exists():
                raise type(error)(
                    f"{error} The same command goes on from {folder.progress().steps:,} steps."
                ) from error
            raise
        folder.update_manifest(status="KILLED" if number else "FINISHED")
    if number:
        say(f"Stopped and saved at {folder.progress().steps:,} steps. The same command goes on from there.")
        raise Interrupted(number)


def _is_finished(spec: ExplorationSpec) -> bool:
    progress = spec.folder.progress()
    return budget_reached(spec.config, progress) and not progress.under_way
