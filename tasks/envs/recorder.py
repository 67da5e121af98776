"""One environment whose episodes are recorded."""

from typing import Any, NamedTuple

import numpy as np

from tasks.coverage import Cell, Grid
from tasks.envs.registry import EnvFactory
from tasks.envs.stepper import Stepper
from tasks.envs.wrappers import can_snapshot
from tasks.episodes import Episode
from tasks.physics.libraries import mujoco
from tasks.physics.simulator import simulator_of
from tasks.physics.watcher import Trace, Watcher
from tasks.spaces.actions import stack_masks


class StepResult(NamedTuple):
    """What one action led to."""

    observation: np.ndarray
    reward: float
    terminated: bool
    steps: int
    cell: Cell
    episode: Episode | None
    """The finished episode, if the action ended one."""
    mask: np.ndarray | None = None
    """The classes that the next action may choose, if the environment restricts them."""


class Recorder:
    def __init__(self, environment: EnvFactory, action_repeat: int, step_limit: int) -> None:
        self.env = environment.make()
        self._stepper = Stepper(self.env, environment.name, action_repeat, step_limit)
        self.spaces, self.can_snapshot, simulator = self._stepper.spaces, can_snapshot(self.env), simulator_of(self.env)
        self._grid = Grid(self.spaces, simulator, environment.view.noise)
        self._trace: Trace | None = None
        if simulator:
            sleeps = simulator.model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_SLEEP)  # which no state holds
            kind = Watcher if environment.origin == "code" or sleeps else Trace
            self._trace = kind(simulator, self.env, environment.varying)

    def reset(
        self,
        seed: int,
        env_index: int = 0,
        began: int = 0,
        snapshot: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> np.ndarray:
        """Begin an episode: at a start state, or at a `snapshot` from an episode of this seed, where `mask` held."""
        flat = self._stepper.reset(seed, snapshot, mask)
        self._about: dict[str, Any] = {"seed": seed, "env_index": env_index, "began": began}
        self._about["restored"] = snapshot is not None
        vector, pixels = self.spaces.split(flat) if self.spaces.images else (flat, None)
        self._vectors, self._frames, self._masks = [vector], [] if pixels is None else [pixels], [self._stepper.mask]
        self._rewards: list[float] = []
        self._actions: list[tuple[np.ndarray, int, int, Cell]] = []
        if self._trace:
            self._trace.begin()
        return flat

    def action_mask(self) -> np.ndarray | None:
        return self._stepper.mask

    def step(self, action: np.ndarray, clock: int | None = None) -> StepResult:
        """Hold a flat action. `clock` is the run's step count once this round is over."""
        stepper, start, total = self._stepper, len(self._rewards), 0.0
        for flat, reward in stepper.hold(action, self._trace.step if self._trace else None):
            self._vectors.append(self.spaces.split(flat)[0] if self._frames else flat)
            self._rewards.append(reward)
            total += reward
        if self._frames:
            self._frames.append(self.spaces.split(flat)[1])
        cell = stepper.info["coverage_cell"] if "coverage_cell" in stepper.info else self._grid.cell(flat)
        self._actions.append((action, stepper.steps, stepper.steps if clock is None else clock, cell))
        self._masks.append(stepper.mask)
        episode = self.so_far() if stepper.ended else None
        return StepResult(flat, total, stepper.terminated, stepper.steps - start, cell, episode, stepper.mask)

    def so_far(self) -> Episode:
        """The episode under way. It may have no actions yet."""
        spaces, trace, count = self.spaces, self._trace, len(self._actions)
        actions, ends, clock, cells = zip(*self._actions, strict=True) if count else ((), (), (), ())
        return Episode(
            spaces,
            step_observations=np.array(self._vectors, np.uint8 if spaces.binary else None),
            frames=np.array(self._frames, np.uint8).reshape(count + 1, spaces.pixel_size),
            step_rewards=np.array(self._rewards),
            snapshots=np.array(trace.snapshots) if trace and count else np.empty((len(self._rewards), 0)),
            unit_actions=np.array(actions, np.float32).reshape(count, spaces.action_size),
            ends=np.array(ends, int),
            clock=np.array(clock, int),
            cells=np.array(cells, np.int32).reshape(count, -1 if count else 0),
            scene=trace.scene if trace else {},
            patches=trace.patches() if trace else {},
            action_masks=stack_masks(self._masks),
            terminated=self._stepper.terminated,
            truncated=self._stepper.ended and not self._stepper.terminated,
            **self._about,
        )

    def snapshot(self) -> np.ndarray:
        """The environment's state, or an empty array if it cannot give one."""
        return np.asarray(self.env.get_wrapper_attr("snapshot")() if self.can_snapshot else [], np.float64)

    def resume(self, episode: Episode, snapshot: np.ndarray) -> None:
        """Go on from what `so_far` and `snapshot` gave."""
        masks: list[Any] = [None] * (len(episode) + 1) if episode.action_masks is None else list(episode.action_masks)
        self.reset(episode.seed, episode.env_index, episode.began, snapshot, masks[-1])
        self._about["restored"], self._stepper.steps, self._masks = episode.restored, episode.steps, masks
        self._vectors, self._rewards = list(episode.step_observations), episode.step_rewards.tolist()
        self._frames = list(episode.frames) if self.spaces.images else []
        self._actions = list(zip(episode.unit_actions, episode.ends, episode.clock, episode.cells, strict=True))
        if self._trace and episode.steps and not episode.snapshots.size:  # format 1 found fewer simulators
            self._trace = None
        if self._trace:
            self._trace.resume(episode)

    def close(self) -> None:
        self.env.close()
