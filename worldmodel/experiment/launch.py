"""`explore`: check what was asked against the folder, then start or resume the run."""

import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

from tasks import environments
from tasks.environments import Factory
from tasks.errors import UserError
from worldmodel.experiment.exploration import Exploration
from worldmodel.experiment.progress import say
from worldmodel.experiment.run import Run
from worldmodel.experiment.training import train
from worldmodel.nn.acceleration import accelerated
from worldmodel.runs.config import (
    ADAPTATION_SECTIONS,
    Config,
    default_preset,
    from_preset,
    read_settings,
    stored_config,
)
from worldmodel.runs.folder import RunFolder, versions

_FREE_ON_RESUME = ("steps", "save.", *ADAPTATION_SECTIONS)


def explore(
    env: str | Factory,
    *,
    out: str | Path,
    preset: str | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Run:
    """Explore `env` with no reward, into the folder `out`. The same call again resumes.

    `env` is `dmc/domain[-task]`, a Gymnasium id, or a function that makes a `gymnasium.Env`.
    `settings` (`steps=500_000`, `model={"units": 256}`) override the YAML file `config`, which overrides the preset.
    """
    folder = RunFolder(out)
    preset, chosen = choose_config(folder, preset, config, settings)
    environment = environments.resolve(env)
    with closing(environment.make()) as probe:
        spaces = environments.spaces_of(probe)
        chosen = chosen.override({"action_repeat": chosen.action_repeat or environments.default_action_repeat(probe)})
        if environments.simulator_of(probe):
            probe.reset(seed=0)  # a task that needs OpenGL is refused here
    if chosen.steps <= chosen.collect.prefill and not folder.holds_run():
        say(f"Nothing is learned until after collect.prefill, {chosen.collect.prefill:,} steps.")

    with accelerated(chosen.compute, chosen.seed, chosen.actor.product_size()) as device:
        module = Exploration(spaces, chosen, device)
        with folder.writing():
            if folder.holds_run():
                _check_resume(folder, environment.name, spaces.describe(), chosen)
            else:
                folder.update_manifest(
                    id=uuid.uuid4().hex,
                    env=environment.name,
                    spaces=spaces.describe(),
                    preset=preset,
                    config=chosen.flat(),
                    versions=versions(),
                    mlflow={"tracking_uri": None, "run_id": None},
                )
            if (done := folder.progress().steps) < chosen.steps or done not in folder.kept_steps():
                folder.update_manifest(config=chosen.flat())
                train(module, environment, folder)
            else:
                say(f"{folder.path} already has {done:,} steps. A larger --steps goes on from there.")
    return Run(out, env)


def choose_config(
    folder: RunFolder | None, preset: str | None, config: str | Path | None, settings: dict[str, Any]
) -> tuple[str, Config]:
    """The preset's name and the settings. What is not given again stays as a run in `folder` has it."""
    if folder and folder.holds_run() and preset in (None, folder.manifest["preset"]):
        preset = folder.manifest["preset"]
        base = stored_config(folder.manifest)
    else:
        preset = preset or default_preset()
        base = from_preset(preset)
    return preset, base.override(read_settings(config)).override(settings)


def _check_resume(folder: RunFolder, env: str, spaces: dict[str, Any], config: Config) -> None:
    manifest = folder.manifest
    pairs = {"env": (manifest["env"], env)} | stored_config(manifest).differences(config)
    differences = [
        f"{name} is {there} there and {here} here"
        for name, (there, here) in pairs.items()
        if there != here and not name.startswith(_FREE_ON_RESUME)
    ]
    if spaces != manifest["spaces"]:
        differences.append("the observation or action space differs")
    if differences:
        raise UserError(f"{folder.path} holds another run: {'; '.join(differences)}. Give --out a new folder.")
