"""What the agent is shown of an environment: its state or images of it, perhaps with noise."""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageOps

from tasks.errors import UserError
from tasks.physics.simulator import Simulator, simulator_of

Env = gymnasium.Env[Any, Any]


@dataclass(frozen=True)
class ObservationConfig:
    obs: Literal["state", "pixels", "both"] = "state"
    size: tuple[int, int] = (64, 64)
    camera: str | None = None
    grey: bool = False
    noise: int = 0
    fit_drawing: bool = True


def can_render(env: Env) -> bool:
    """Whether this instance can be drawn. An environment that draws itself must be made with a render mode."""
    return _drawn_simulator(env) is not None or env.render_mode == "rgb_array"


class Camera:
    """Draws an environment, with MuJoCo or with its own `render`."""

    def __init__(self, env: Env, name: str | None = None, fit: bool = True) -> None:
        self._fit = fit
        self._env, self._name, self._simulator = env, name, simulator_of(env) if name else _drawn_simulator(env)
        if name and not self._simulator:
            raise UserError("Only MuJoCo environments have cameras to choose from.")

    def draw(self, size: tuple[int, int], keep_shape: bool = False) -> np.ndarray:
        """[height, width, 3]. With `keep_shape`, an environment's own drawing is fitted within `size`."""
        if self._simulator:
            return self._simulator.render(*size, self._name, self._fit)
        try:
            image = Image.fromarray(np.asarray(self._env.render(), np.uint8)).convert("RGB")
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"The environment cannot draw itself: {error}") from error
        fit = ImageOps.contain if keep_shape else Image.Image.resize
        return np.array(fit(image, (size[1], size[0]), Image.Resampling.BOX))


def _drawn_simulator(env: Env) -> Simulator | None:
    simulator = simulator_of(env)
    draws_itself = env.render_mode == "rgb_array" or "rgb_array" in env.metadata.get("render_modes", ())
    return simulator if simulator and (simulator.has_renderer or not draws_itself) else None


class SnapshotWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper of ours, which changes observations alone and passes snapshots through."""

    def show(self, observation: Any) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._shown(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._shown(self.env.step(action))

    def _shown(self, result: Any) -> Any:
        """A result of the wrong form is passed on, for the stepper to explain."""
        return (self.show(result[0]), *result[1:]) if isinstance(result, tuple | list) else result

    def snapshot(self) -> np.ndarray:
        return np.asarray(self.env.get_wrapper_attr("snapshot")())

    def restore(self, snapshot: np.ndarray) -> Any:
        return self.show(self.env.get_wrapper_attr("restore")(snapshot))


class Pixels(SnapshotWrapper):
    """The image in place of the observation, or with `both`, a Dict of `pixels` and `state`."""

    def __init__(self, env: Env, view: ObservationConfig) -> None:
        super().__init__(env)
        self._view, self._camera = view, Camera(env, view.camera, view.fit_drawing)
        self.unseen = False
        """Set while an action is held: nobody sees those steps, so they repeat the last image."""
        image = spaces.Box(0, 255, (*view.size, 1 if view.grey else 3), np.uint8)
        both = [("pixels", image), ("state", env.observation_space)]
        self.observation_space = spaces.Dict(both) if view.obs == "both" else image

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        # The episode's end, or a mask, can end the hold early.
        self.unseen &= len(result) == 5 and not (result[2] or result[3] or "action_mask" in (result[4] or ()))
        return self._shown(result)

    def show(self, observation: Any) -> Any:
        if not self.unseen:
            image = self._camera.draw(self._view.size)
            self._image = np.array(Image.fromarray(image).convert("L"))[..., None] if self._view.grey else image
        return {"pixels": self._image, "state": observation} if self._view.obs == "both" else self._image


class Noisy(SnapshotWrapper):
    """Appends uniform noise to any observation, as a Dict of `observation` and `noise`."""

    def __init__(self, env: Env, count: int) -> None:
        super().__init__(env)
        self._count, self._key = count, [0, 0]
        noise = spaces.Box(0, 1, (count,))
        self.observation_space = spaces.Dict([("observation", env.observation_space), ("noise", noise)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._key = [seed, 0]
        return super().reset(seed=seed, options=options)

    def show(self, observation: Any) -> Any:
        self._key[1] += 1  # a counter is a random state that fits in a snapshot
        return {"observation": observation, "noise": np.random.default_rng(self._key).random(self._count, np.float32)}

    def snapshot(self) -> np.ndarray:
        return np.append(super().snapshot(), self._key[1])

    def restore(self, snapshot: np.ndarray) -> Any:
        self._key[1] = int(snapshot[-1]) - 1
        return super().restore(snapshot[:-1])


def can_snapshot(env: Env) -> bool:
    """Whether `snapshot` and `restore` hold all of its state. Under another's wrapper they may not."""
    while isinstance(env, SnapshotWrapper | gymnasium.wrappers.OrderEnforcing | gymnasium.wrappers.PassiveEnvChecker):
        env = env.env
    return callable(getattr(env, "snapshot", None)) and callable(getattr(env, "restore", None))
