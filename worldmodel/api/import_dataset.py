"""A run whose episodes come from a Minari dataset."""

import uuid
from pathlib import Path
from typing import Any

from tasks.errors import UserError
from worldmodel.api.run import Run
from worldmodel.export import minari
from worldmodel.progress import track
from worldmodel.runs.checkpoints import write_tensors
from worldmodel.runs.config import DATASET
from worldmodel.runs.folder import Progress, RunFolder, versions
from worldmodel.runs.overrides import gather
from worldmodel.runs.presets import default_preset, from_preset
from worldmodel.tracking.background import sync_now
from worldmodel.training.offline import load_model


def import_minari(
    dataset: str | Path,
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Fit a world model to a dataset, given by its folder or its local id. The same call again resumes."""
    source, folder, preset = minari.open_dataset(dataset), RunFolder(out), preset or default_preset()
    if not source.source.total_steps:
        raise UserError(f"The dataset {source.name} has no steps.")
    chosen = from_preset(preset).override({"action_repeat": source.action_repeat}).override(gather(config, settings))
    facts = {"explorer": DATASET, "learner": "direct", "steps": int(source.source.total_steps) * source.action_repeat}
    entries: dict[str, Any] = {"env": f"minari:{source.name}", "spaces": source.spaces.describe(), "preset": preset}
    entries |= {"config": chosen.override(facts).flat(), "env_kwargs": {}, "episode_steps": None}
    if folder.holds_run() and not entries.items() <= folder.manifest.items():
        raise UserError(f"{folder.path} holds another run. Give --out a new folder.")
    with folder.writing():
        if not folder.holds_run():
            folder.update_manifest(id=uuid.uuid4().hex, versions=versions(), status="RUNNING", **entries)
        if not folder.checkpoint.exists():
            store, steps = folder.episodes(), 0
            store.rewind(0)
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
