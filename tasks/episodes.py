"""An episode, at the simulator's own resolution, and its form on disk."""

import io
import zipfile
import zlib
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from tasks.errors import UserError
from tasks.scene import Scene
from tasks.spaces import Spaces

_SCENE = "scene/"


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """T actions, held for S simulator steps in all.

    Users read `observations`, `actions`, `rewards` and `terminated`.
    """

    spaces: Spaces
    step_observations: np.ndarray
    """[S + 1, O], flattened."""
    step_rewards: np.ndarray
    """[S], the environment's own."""
    snapshots: np.ndarray
    """[S, state], with no columns where there is no simulator."""
    unit_actions: np.ndarray
    """[T, A], in [-1, 1]."""
    ends: np.ndarray
    """[T], the episode's step count after each action."""
    clock: np.ndarray
    """[T], the whole run's step count after each action."""
    terminated: bool
    scene: Scene

    def __len__(self) -> int:
        return len(self.ends)

    def __repr__(self) -> str:
        return f"Episode(actions={len(self)}, steps={self.steps}, terminated={self.terminated})"

    @property
    def steps(self) -> int:
        return len(self.step_rewards)

    @property
    def flat_observations(self) -> np.ndarray:
        """[T + 1, O]: what the agent saw."""
        return np.asarray(self.step_observations[np.r_[0, self.ends]])

    @cached_property
    def observations(self) -> Any:
        """T + 1 observations in the environment's own form: an array for a Box, else a list."""
        observations = [self.spaces.unflatten(row) for row in self.flat_observations]
        return np.stack(observations) if isinstance(self.spaces.observation, gym_spaces.Box) else observations

    @cached_property
    def actions(self) -> np.ndarray:
        """T actions, exactly as the environment received them."""
        return np.stack([self.spaces.scale_action(action) for action in self.unit_actions])

    @property
    def rewards(self) -> np.ndarray:
        """[T]: the environment's own reward for each action."""
        return self.sum_by_action(self.step_rewards)

    def sum_by_action(self, values: np.ndarray) -> np.ndarray:
        """[S, ...] to [T, ...]."""
        return np.add.reduceat(values, np.r_[0, self.ends[:-1]])

    def until(self, clock: int) -> "Episode":
        """The part that existed when the run had taken `clock` steps. It may be empty."""
        actions = int(np.searchsorted(self.clock, clock, side="right"))
        steps = self.ends[actions - 1] if actions else 0
        return replace(
            self,
            step_observations=self.step_observations[: steps + 1],
            step_rewards=self.step_rewards[:steps],
            snapshots=self.snapshots[:steps],
            unit_actions=self.unit_actions[:actions],
            ends=self.ends[:actions],
            clock=self.clock[:actions],
            terminated=self.terminated and actions == len(self),
        )

    def to_bytes(self) -> bytes:
        """A NumPy `.npz` archive of plain arrays."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        arrays |= {_SCENE + name: value for name, value in self.scene.items()}
        buffer = io.BytesIO()
        # Snapshots are mostly zeros, which the fastest level packs as well as the slowest.
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, value in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, value)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path, spaces: Spaces, snapshots: bool = True) -> "Episode":
        """Without `snapshots`, the bulk of the file is not read and physics rewards cannot be computed."""
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = {name: file[name] for name in _ARRAYS if snapshots or name != "snapshots"}
                scene = {name.removeprefix(_SCENE): file[name] for name in file if name.startswith(_SCENE)}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"The episode file {path} is missing or damaged: {error}") from error
        arrays.setdefault("snapshots", np.empty((len(arrays["step_rewards"]), 0)))
        return cls(spaces, terminated=bool(arrays.pop("terminated")), scene=scene, **arrays)


_ARRAYS = [field.name for field in fields(Episode) if field.name not in ("spaces", "scene")]
