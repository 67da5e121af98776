"""A policy as a `torch.export` program."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn

from planners.actor import Actor
from tasks.spaces.actions import span
from tasks.spaces.serialise import leaves
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.adaptations import RECORD
from worldmodel.runs.atomic import check_file, write_atomically

ABOUT = "about.json"


class Program(nn.Module):
    """(observation [N, O], state [N, S]) to (action [N, K], state). A state of zeros starts an episode.

    Observations are flattened by Gymnasium. An action is its values in the environment's own units, in the same order.
    With a `goal_scale`, the mean and the deviation of its goals, it also takes a goal [N, G].
    """

    matrix: Tensor
    offset: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor
    goal_scale: Tensor

    def __init__(
        self, model: WorldModel, actor: Actor, action_repeat: int, goal_scale: tuple[Tensor, Tensor] | None
    ) -> None:
        super().__init__()
        self.normaliser, self.encoder, self.dynamics = model.normaliser, model.encoder, model.dynamics
        self.actor, self.decoder = actor, model.decoder if actor.aim else None
        self.sizes = [model.latent_size, model.action_size, 1]
        for name, values in _to_environment(model).items():
            self.register_buffer(name, torch.as_tensor(values, dtype=torch.bool if name == "whole" else torch.float32))
        self.register_buffer("goal_scale", torch.cat(goal_scale) if goal_scale else None)
        self.inputs = {"observation": model.spaces.observation_size, "state": sum(self.sizes)}
        self.inputs |= {"goal": goal_scale[0].shape[1]} if goal_scale else {}
        sizes = {f"{name}_size": size for name, size in (self.inputs | {"action": len(self.low)}).items()}
        self.about = json.dumps(sizes | {"action_repeat": action_repeat, "spaces": model.spaces.describe()})

    def exported(self) -> torch.export.ExportedProgram:
        example, batch = tuple(torch.zeros(2, size) for size in self.inputs.values()), torch.export.Dim("batch")
        exported = torch.export.export(self.requires_grad_(False), example, dynamic_shapes=({0: batch},) * len(example))
        for node in exported.graph.nodes:  # a stack trace names files on this machine
            node.meta.pop("stack_trace", None)
        return exported

    def forward(self, observation: Tensor, state: Tensor, goal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        latent, previous, begun = state.split(self.sizes, -1)
        embedding = self.encoder(self.normaliser(observation))
        latent = self.dynamics.observe(latent, previous, embedding, 1 - begun[:, 0])[0]
        unit = self.actor.mode(latent, None if goal is None else (goal - self.goal_scale[0]) / self.goal_scale[1])
        action = unit @ self.matrix + self.offset
        action = torch.where(self.whole, action.round(), action).clamp(self.low, self.high)
        return action, torch.cat([latent, unit, torch.ones_like(begun)], -1)


def save_program(program: Program, path: Path) -> Path:
    check_file(path, ".pt2", _is_our_program)
    torch.export.save(program.exported(), buffer := io.BytesIO(), extra_files={ABOUT: program.about})
    write_atomically(path, buffer.getvalue())
    return path.resolve()


def _is_our_program(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(f"/extra/{ABOUT}")]
            return any(b'"action_repeat"' in archive.read(name) for name in names)
    except zipfile.BadZipFile:
        return path.with_name(RECORD).exists()  # one that was damaged, in an adaptation's own folder


def _to_environment(model: WorldModel) -> dict[str, np.ndarray]:
    """Each value of an action is linear in the flat one: a scaled value, or a one-hot class times its number."""
    columns, index, parts = [], 0, iter(model.spaces.actions.discrete_parts)
    for _, leaf in leaves(model.spaces.action):
        if isinstance(leaf, gym_spaces.Box):
            for start, end, low, high in zip(*span(leaf), leaf.low.flat, leaf.high.flat, strict=True):
                weights = np.eye(1, model.action_size, index)[0] * (end - start) / 2
                columns.append((weights, (start + end) / 2, low, high, leaf.low.dtype.kind != "f"))
                index += 1
        else:
            for first in np.broadcast_to(getattr(leaf, "start", 0), leaf.shape or (1,)).flat:
                classes, weights = next(parts), np.zeros(model.action_size)
                weights[classes], index = np.arange(len(classes)), classes.stop
                columns.append((weights, first, first, first + len(classes) - 1, True))
    matrix, *rest = map(np.array, zip(*columns, strict=True))
    return dict(zip(("matrix", "offset", "low", "high", "whole"), [matrix.T.copy(), *rest], strict=True))
