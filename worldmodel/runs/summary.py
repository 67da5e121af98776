"""What a run holds, read without loading torch."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tasks.errors import UserError
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.folder import MANIFEST, RunFolder, mlflow_location


def summarise(folder: RunFolder) -> dict[str, Any]:
    manifest, config = folder.manifest, folder.manifest["config"]
    progress, (adaptations, problems) = folder.progress(), AdaptationFolder.readable_in(folder)
    return {
        "path": str(folder.path),
        "env": manifest["env"],
        "preset": manifest["preset"],
        **{name: config[name] for name in ("explorer", "learner", "obs", "seed", "action_repeat", "task_weight")},
        **{name: manifest[name]["name"] for name in ("start_from", "toward") if manifest.get(name)},
        "budget": config["steps"],
        **{name: getattr(progress, name) for name in ("steps", "episodes", "updates")},
        "kept_steps": folder.kept_steps(),
        "mlflow": mlflow_location(folder.path),
        "adaptations": [_adaptation(each) for each in adaptations],
        "problems": problems,
    }


def find_runs(root: Path) -> list[dict[str, Any]]:
    """The runs in `root`, and up to two levels below it. One that cannot be read has an `error`."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder.")
    found = []
    for manifest in sorted(file for depth in range(3) for file in root.glob("*/" * depth + MANIFEST)):
        try:
            found.append(summarise(RunFolder(manifest.parent)))
        except UserError as error:
            found.append({"path": str(manifest.parent), "error": str(error)})
    return found


def by_environment(evaluations: Collection[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """List the results from other environments apart, so that none is taken for the policy's own."""
    return {
        "evaluations": [each for each in evaluations if not each.get("env")],
        "other_envs": [each for each in evaluations if each.get("env")],
    }


def _adaptation(folder: AdaptationFolder) -> dict[str, Any]:
    facts = {
        name: folder.record[name]
        for name in ("reward", "label", "steps", "shots", "tuned", "ending", "preview", "goals", "avoid")
    }
    return {"folder": folder.path.name} | facts | by_environment(folder.record["evaluations"])
