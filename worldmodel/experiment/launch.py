"""`explore`: start or resume a run."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.environments import Factory
from tasks.errors import RunError
from worldmodel.experiment import ranks, request
from worldmodel.experiment.explorer_module import Plan
from worldmodel.experiment.interruption import Interrupted
from worldmodel.experiment.ledger import is_spent
from worldmodel.experiment.run import Run
from worldmodel.experiment.training import train
from worldmodel.nn.team import Team
from worldmodel.progress import say
from worldmodel.runs.folder import RunFolder, versions
from worldmodel.tracking.tracker import Tracker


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
    plan, entries, description = request.prepare(
        env, env_kwargs, folder, request.choose(folder, preset, config, settings)
    )
    if node := ranks.node_rank(plan.config):
        if not _is_finished(plan) and (number := ranks.train_ranks(plan, node, None)):
            raise Interrupted(number)
    else:
        lead(plan, entries, description)
    return Run(out, env)


def lead(plan: Plan, entries: dict[str, Any], description: str) -> None:
    """The first node's part: it alone writes the folder, and tracks."""
    folder, config = plan.folder, plan.config
    with folder.writing(), Tracker(folder) as tracker:
        if not folder.holds_run():
            about = {"id": uuid.uuid4().hex, "versions": versions(), "config": config.flat(), "status": "RUNNING"}
            folder.update_manifest(**about | entries)
        elif _is_finished(plan):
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
            number = train(plan, Team(), tracker) if alone else ranks.train_ranks(plan, 0, tracker)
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


def _is_finished(plan: Plan) -> bool:
    progress = plan.folder.progress()
    return is_spent(plan.config, progress) and not progress.under_way
