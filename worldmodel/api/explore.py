"""Starting or resuming a run, whose episodes come from exploring or from a Minari dataset."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.envs.registry import Factory
from tasks.errors import RunError, UserError
from tasks.rewards.base import RewardLike
from worldmodel.api.run import Run
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration import distributed, preflight
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.episode_log import budget_reached
from worldmodel.exploration.inheritance import Parent
from worldmodel.exploration.prepare import prepare
from worldmodel.exploration.spec import preset_for, resolve
from worldmodel.exploration.train import train
from worldmodel.exploration.unused_settings import MIXED_INTO_ACTIONS
from worldmodel.export import minari
from worldmodel.progress import say, track
from worldmodel.runs.checkpoints import write_tensors
from worldmodel.runs.config import DATASET
from worldmodel.runs.folder import Progress, RunFolder, versions
from worldmodel.runs.overrides import gather, without_compute
from worldmodel.runs.presets import from_preset, stored_config
from worldmodel.tracking.background import Tracker, sync_now
from worldmodel.training.offline import load_model
from worldmodel.training.signals import Interrupted
from worldmodel.training.trainer import Callbacks, Hooks, Loggers

_OF_EXPLORING = ("steps", "episodes", "stop_at_success", "explorer", "learner", "devices", "nodes", "save.")
_OF_AN_EXPLORER = ("bonus_weight", "task_weight", "actor.", "objectives.", "dqn.", "tabular.", "go_explore.")


def explore(
    env: str | Factory,
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    env_kwargs: Mapping[str, Any] | str | None = None,
    start_from: Run | str | Path | None = None,
    toward: RewardLike | None = None,
    callbacks: Callbacks = None,
    logger: Loggers = None,
    **settings: Any,
) -> Run:
    """Explore an environment with no reward, and store the run in the folder `out`. The same call again resumes it.

    `env` is `dmc/domain[-task]`, a Gymnasium id, a MuJoCo model's file, or a function that makes an environment, and
    `env_kwargs` are passed to it. The keyword `settings`, such as `steps=500_000` or `model={"units": 256}`, override
    the YAML file `config`, which overrides the `preset`. `callbacks` and `logger` take Lightning's own. When a
    callback stops the run before its budget, the same call goes on from there.

    `start_from` is a run to go on from, which stays as it is. The new run begins with its model, and with its episodes
    if the robot is the same. `steps` counts only new ones. `toward` is a reward that steers the curiosity, so what is
    adapted from this run is labelled steered, and not zero-shot.
    """
    folder, hooks = RunFolder(out), Hooks.of(callbacks, logger)
    parent = start_from.path if isinstance(start_from, Run) else start_from
    resolved = resolve(env, folder, preset, gather(config, settings), env_kwargs, parent, toward)
    spec, entries, description = prepare(folder, resolved)
    spec = spec._replace(hooks=hooks)
    if node := distributed.node_rank(spec.config):
        if not _is_finished(spec) and (number := distributed.train_ranks(spec, node, None)):
            raise Interrupted(number)
    else:
        lead(spec, entries, description, resolved.parent)
    return Run(out, env)


def import_minari(
    dataset: str | Path,
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Store a Minari dataset as a run in the folder `out`, and fit a world model to it. The same call again resumes.

    `dataset` is its folder or its local id. `preset`, `config` and `settings` are as in `explore`.
    """
    source, folder, given = minari.open_dataset(dataset), RunFolder(out), gather(config, settings)
    if not source.source.total_steps:
        raise UserError(f"The dataset {source.name} has no steps.")
    resumes = folder.has_begun()
    if resumes and preset in (None, folder.manifest["preset"]):
        preset, base = folder.manifest["preset"], stored_config(folder.manifest)
    else:
        base = from_preset(preset := preset or preset_for(given))
    for name in base.differences(base.override(given)):
        if name.startswith((*_OF_EXPLORING, *_OF_AN_EXPLORER, "collect.prefill", *MIXED_INTO_ACTIONS)):
            raise UserError(f"The setting {name} would have no effect, because nothing is explored. Leave it out.")
    facts = {"explorer": DATASET, "learner": "direct", "steps": int(source.source.total_steps) * source.action_repeat}
    chosen = base.override({"action_repeat": source.action_repeat}).override(given).override(facts)
    preflight.check_networks(source.spaces, chosen)
    entries: dict[str, Any] = {"env": f"minari:{source.name}", "spaces": source.spaces.describe(), "preset": preset}
    if resumes:
        here, there = entries | without_compute(chosen.flat()), folder.manifest | folder.manifest["config"]
        if differing := [name for name, value in here.items() if there.get(name) != value]:
            raise UserError(
                f"{folder.path} holds another run, which differs in {', '.join(differing)}. Give --out a new folder."
            )
    with folder.writing():
        if not resumes:
            _begin(
                folder,
                entries
                | {
                    "config": chosen.flat(),
                    "env_kwargs": {},
                    "episode_steps": None,
                    "start_from": None,
                    "toward": None,
                },
            )
        if not folder.progress().steps:
            store, steps = folder.episodes(), 0
            store.rewind(0)  # these are from an import of this dataset that was stopped
            for episode in track(minari.read(source), "Importing", source.source.total_episodes):
                store.append(episode, wait=True)
                steps += episode.steps
            store.flush()
            write_tensors(folder.checkpoint, {}, Progress(steps, len(store)))
        run = Run(out)
        load_model(run.context, config=chosen)
        folder.update_manifest(status="FINISHED")
    sync_now(folder)
    return run


def lead(spec: ExplorationSpec, entries: dict[str, Any], description: str, parent: Parent | None = None) -> None:
    """Do the first node's part of an exploration. It alone writes the folder and sends it to MLflow."""
    folder, config = spec.folder, spec.config
    with folder.writing(), Tracker(folder) as tracker:
        if not folder.has_begun():
            _begin(folder, entries | {"config": config.flat()})
        elif _is_finished(spec):
            folder.update_manifest(status="FINISHED")
            say(f"{folder.path} already has {folder.progress().steps:,} steps. A larger budget goes on from there.")
            return
        if (record := folder.manifest.get("start_from")) and not (
            folder.progress().steps or folder.first_weights.exists()
        ):
            if not parent:
                raise UserError(f"{folder.path} was stopped while it copied {record['name']}. Give start_from again.")
            parent.bequeath(folder, config)
        say(description)
        if folder.progress().steps and not folder.metrics.exists():
            say(f"{folder.metrics} is missing, so the curves begin again from here.")
        if config.has_world_model and config.steps <= config.collect.prefill:
            say(f"Nothing is learned until after collect.prefill, {config.collect.prefill:,} steps.")
        folder.update_manifest(config=config.flat(), status="RUNNING")
        tracker.update()
        try:
            alone = config.devices * config.nodes == 1
            number = train(spec, DistributedContext(), tracker) if alone else distributed.train_ranks(spec, 0, tracker)
        except Exception as error:
            with suppress(RunError):  # the disk may be what failed
                folder.update_manifest(status="FAILED")
            if isinstance(error, RunError) and (saved := folder.progress().steps):
                raise type(error)(f"{error} The same command goes on from {saved:,} steps.") from error
            raise
        folder.update_manifest(status="KILLED" if number else "FINISHED")
    if number:
        say(f"Stopped and saved at {folder.progress().steps:,} steps. The same command goes on from there.")
        raise Interrupted(number)


def _begin(folder: RunFolder, entries: dict[str, Any]) -> None:
    """Start a run, in an empty folder or in the place of one that stored no step."""
    same = folder.holds_run() and entries.items() <= folder.manifest.items()
    if not same:  # MLflow cannot change a run's parameters, so other settings get another id
        folder.metrics.unlink(missing_ok=True)
        folder.update_manifest(id=uuid.uuid4().hex, versions=versions(), status="RUNNING", **entries)
    # From now on a missing checkpoint is always damage, and never a crash before the first was due.
    write_tensors(folder.checkpoint, {}, Progress())


def _is_finished(spec: ExplorationSpec) -> bool:
    progress = spec.folder.progress()
    return budget_reached(spec.config, progress) and not progress.under_way
