"""What a task changes in the MuJoCo model when it resets: targets, terrain, damping."""

from typing import Any

import numpy as np

from tasks.errors import UserError

Scene = dict[str, np.ndarray]
"""The model's arrays that differ from the model as it was loaded, by MuJoCo's names."""


class SceneState:
    """Captures and restores the scenes of one `mujoco.MjModel`, with no knowledge of the task."""

    def __init__(self, model: Any) -> None:
        members = {name: getattr(model, name) for name in dir(model) if not name.startswith("_")}
        members |= {f"opt.{name}": getattr(model.opt, name) for name in ("gravity", "wind")}
        self.arrays: Scene = {
            name: value for name, value in members.items() if isinstance(value, np.ndarray) and value.size
        }
        self._loaded = {name: value.copy() for name, value in self.arrays.items()}

    def capture(self) -> Scene:
        return {
            name: value.copy() for name, value in self.arrays.items() if value.tobytes() != self._loaded[name].tobytes()
        }

    def restore(self, scene: Scene) -> None:
        for name, value in ({name: self._loaded[name] for name in self.capture()} | scene).items():
            if name not in self.arrays or self.arrays[name].shape != value.shape:
                raise UserError(f"The stored scene's {name!r} does not fit this version of the MuJoCo model.")
            self.arrays[name][...] = value
