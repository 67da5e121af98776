"""A policy's weights. Those that were trained in the same world model share one file of it."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from tasks.errors import UserError
from tasks.rewards.goals import Goals
from worldmodel.runs.adaptations import RECORD, AdaptationFolder, writing_beside
from worldmodel.runs.checkpoints import digest_of, read_tensors, section, write_tensors
from worldmodel.runs.folder import RunFolder


def share_model(run: RunFolder, weights: dict[str, Tensor]) -> str:
    """Store a model unless it is there, and give the name by which a policy's record finds it.

    The run's checkpoints would not do: exploring further replaces them, and a policy acts without them.
    """
    path = _shared(run, digest := digest_of(weights))
    with writing_beside(run):
        with suppress(UserError):
            if digest_of(read_tensors(path)) == digest:
                return digest
        write_tensors(path, weights)
    return digest


def read_policy(run: RunFolder, folder: AdaptationFolder) -> tuple[dict[str, Tensor], dict[str, Tensor], Goals | None]:
    """The weights of its world model, its own, and the goals that it was trained for."""
    weights = read_tensors(folder.weights)
    if not (model := section("model", weights)):
        if not re.fullmatch(r"[0-9a-f]+", digest := str(folder.record.get("model"))):
            raise UserError(f"{folder.path / RECORD} is missing or damaged: it names no model.")
        try:
            model = read_tensors(_shared(run, digest))
        except UserError as error:
            steps = folder.record["steps"]
            raise UserError(
                f"{error}. Restore it, or adapt to any reward at {steps} steps, which writes it."
            ) from error
    goals = Goals(weights["goals"].numpy(), folder.record["goals"] == "box") if "goals" in weights else None
    return model, section("task", weights), goals


def remove_policy(run: RunFolder, folder: AdaptationFolder) -> None:
    """With its model's file, unless another policy has that too, or may be about to."""
    with writing_beside(run):
        try:
            shutil.rmtree(folder.path.rename(run.adaptations / f"removed-{folder.path.name}"))
        except OSError as error:
            raise UserError(f"Could not remove {folder.path}: {error.strerror}.") from error
        others, problems = AdaptationFolder.readable_in(run)
        if not (problems or any(each.is_dir() for each in run.adaptations.glob("unfinished-*"))):
            used = {_shared(run, str(each.record.get("model"))) for each in others}
            for path in set(run.adaptations.glob(_shared(run, "*").name)) - used:
                path.unlink()


def _shared(run: RunFolder, digest: str) -> Path:
    return run.adaptations / f"shared-model-{digest}.safetensors"
