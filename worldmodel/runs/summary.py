"""What a run holds, read without loading torch."""

from pathlib import Path
from typing import Any

from tasks.errors import UserError
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.folder import MANIFEST, RunFolder, mlflow_location


def summarise(folder: RunFolder) -> dict[str, Any]:
    manifest, config = folder.manifest, folder.manifest["config"]
    return {
        "path": str(folder.path),
        "env": manifest["env"],
        "preset": manifest["preset"],
        **{name: config[name] for name in ("explorer", "learner", "obs", "seed", "action_repeat", "task_weight")},
        "budget": config["steps"],
        **{name: getattr(folder.progress(), name) for name in ("steps", "episodes", "updates")},
        "kept_steps": folder.kept_steps(),
        "mlflow": mlflow_location(folder.path),
        "adaptations": [_adaptation(each) for each in AdaptationFolder.all_in(folder)],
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


def _adaptation(folder: AdaptationFolder) -> dict[str, Any]:
    names = ("reward", "label", "steps", "shots", "evaluations")
    return {"folder": folder.path.name, **{name: folder.record[name] for name in names}}
