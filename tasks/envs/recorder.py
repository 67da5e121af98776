"""One environment, with action repeat, that records its episodes."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from tasks.coverage import Cell, Grid
from tasks.envs.registry import EnvFactory, spaces_of
from tasks.envs.wrappers import Pixels, can_snapshot
from tasks.episodes import Episode
from tasks.errors import RunError, UserError, described
from tasks.physics.simulator import simulator_of


class StepResult(NamedTuple):
    """What one action led to."""

    observation: np.ndarray
    reward: float
    terminated: bool
    steps: int
    cell: Cell
    episode: Episode | None
    """The finished episode, if the action ended one."""


class Recorder:
    def __init__(self, environment: EnvFactory, action_repeat: int, step_limit: int) -> None:
        self._name, self.env = environment.name, environment.make()
        self._action_repeat, self._step_limit = action_repeat, step_limit
        self.spaces, self._simulator = spaces_of(self.env), simulator_of(self.env)
        self._grid, self._to_environment = Grid(self.spaces, self._simulator), self.spaces.actions.to_environment
        self._pixels = self.env if isinstance(self.env, Pixels) else None
        self.can_snapshot = can_snapshot(self.env)

    def reset(self, seed: int, env_index: int = 0, began: int = 0, snapshot: np.ndarray | None = None) -> np.ndarray:
        """Begin an episode: at a start state, or at a `snapshot` that was taken in an episode of this `seed`."""
        self._about: dict[str, Any] = {
            "seed": seed,
            "env_index": env_index,
            "began": began,
            "restored": snapshot is not None,
        }
        self._vectors: list[np.ndarray] = []
        self._rewards: list[float] = []
        self._states: list[np.ndarray] = []
        self._actions: list[tuple[np.ndarray, int, int, Cell]] = []
        try:
            observation = self.env.reset(seed=seed)[0]
        except Exception as error:
            self._fail(error)
        self._scene = self._simulator.stage.capture() if self._simulator else {}
        flat = self._keep(observation if snapshot is None else self.env.get_wrapper_attr("restore")(snapshot))
        self._frames = [self.spaces.split(flat)[1]] if self.spaces.images else []
        return flat

    def step(self, action: np.ndarray, clock: int | None = None) -> StepResult:
        """Hold a flat action. `clock` is the run's step count once this round is over."""
        rewards, start, total = self._rewards, len(self._rewards), 0.0
        last = min(start + self._action_repeat, self._step_limit)
        while True:
            if self._pixels:
                self._pixels.unseen = len(rewards) + 1 < last
            try:
                observation, reward, terminated, truncated, info = self.env.step(self._to_environment(action))
            except Exception as error:
                self._fail(error)
            rewards.append(float(reward))
            total += rewards[-1]
            flat = self._keep(observation)
            if self._simulator:
                self._states.append(self._simulator.state.copy())
            if terminated or truncated or len(rewards) == last:
                break
        if self._frames:
            self._frames.append(self.spaces.split(flat)[1])
        cell = info["coverage_cell"] if "coverage_cell" in info else self._grid.cell(flat)
        end, terminated = len(rewards), bool(terminated)
        self._actions.append((action, end, end if clock is None else clock, cell))
        episode = self.so_far(terminated) if terminated or truncated or end >= self._step_limit else None
        return StepResult(flat, total, terminated, end - start, cell, episode)

    def so_far(self, terminated: bool = False) -> Episode:
        """The episode under way. It may have no actions yet."""
        spaces, count = self.spaces, len(self._actions)
        actions, ends, clock, cells = zip(*self._actions, strict=True) if count else ((), (), (), ())
        return Episode(
            spaces,
            step_observations=np.array(self._vectors, np.uint8 if spaces.binary else None),
            frames=np.array(self._frames, np.uint8).reshape(count + 1, spaces.pixel_size),
            step_rewards=np.array(self._rewards),
            snapshots=np.array(self._states) if self._states else np.empty((len(self._rewards), 0)),
            unit_actions=np.array(actions, np.float32).reshape(count, spaces.action_size),
            ends=np.array(ends, int),
            clock=np.array(clock, int),
            cells=np.array(cells, np.int32).reshape(count, -1 if count else 0),
            scene=self._scene,
            terminated=terminated,
            **self._about,
        )

    def snapshot(self) -> np.ndarray:
        """Empty if the environment has none to give."""
        return np.asarray(self.env.get_wrapper_attr("snapshot")() if self.can_snapshot else [], np.float64)

    def resume(self, episode: Episode, snapshot: np.ndarray) -> None:
        """Go on from what `so_far` and `snapshot` gave."""
        self.reset(episode.seed, episode.env_index, episode.began, snapshot)
        self._about["restored"] = episode.restored
        self._vectors, self._rewards = list(episode.step_observations), episode.step_rewards.tolist()
        self._frames = list(episode.frames) if self.spaces.images else []
        self._states = list(episode.snapshots) if self._simulator else []
        self._actions = list(zip(episode.unit_actions, episode.ends, episode.clock, episode.cells, strict=True))

    def close(self) -> None:
        self.env.close()

    def _keep(self, observation: Any) -> np.ndarray:
        flat = self.spaces.flatten(observation)
        if problem := self.spaces.not_finite(flat):
            raise UserError(f"{self._name} gave {problem} at step {len(self._rewards)} of an episode.")
        self._vectors.append(self.spaces.split(flat)[0] if self.spaces.images else flat)
        return flat

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, UserError | RunError):
            raise error
        step = len(self._rewards)
        raise RunError(f"{self._name} raised {described(error)}, at step {step} of an episode.") from error
