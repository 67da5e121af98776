"""A run whose episodes come from a Minari dataset."""

from pathlib import Path
from typing import Any

from tasks.errors import UserError
from worldmodel.api.explore import begin
from worldmodel.api.run import Run
from worldmodel.exploration.spec import preset_for
from worldmodel.export import minari
from worldmodel.progress import track
from worldmodel.runs.checkpoints import write_tensors
from worldmodel.runs.config import DATASET
from worldmodel.runs.folder import Progress, RunFolder
from worldmodel.runs.overrides import gather, without_compute
from worldmodel.runs.presets import from_preset, stored_config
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
    facts = {"explorer": DATASET, "learner": "direct", "steps": int(source.source.total_steps) * source.action_repeat}
    chosen = base.override({"action_repeat": source.action_repeat}).override(given).override(facts)
    entries: dict[str, Any] = {"env": f"minari:{source.name}", "spaces": source.spaces.describe(), "preset": preset}
    if resumes:
        here, there = entries | without_compute(chosen.flat()), folder.manifest | folder.manifest["config"]
        if differing := [name for name, value in here.items() if there.get(name) != value]:
            raise UserError(
                f"{folder.path} holds another run, which differs in {', '.join(differing)}. Give --out a new folder."
            )
    with folder.writing():
        if not resumes:
            begin(folder, entries | {"config": chosen.flat(), "env_kwargs": {}, "episode_steps": None})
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
