"""The one loop that steps an environment: it holds an action, and checks all that comes back."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tasks.envs.registry import spaces_of
from tasks.envs.wrappers import Env, Pixels
from tasks.errors import RunError, UserError, described
from tasks.physics.libraries import control
from tasks.physics.watcher import unstable


class Stepper:
    """Its attributes describe the environment's latest step. Observations, actions and masks are flat."""

    def __init__(self, env: Env, name: str, action_repeat: int, step_limit: int) -> None:
        self.env, self._name, self._action_repeat, self._step_limit = env, name, action_repeat, step_limit
        self.spaces = spaces_of(env)
        self._pixels = env if isinstance(env, Pixels) else None
        self.steps = 0
        self.terminated = self.ended = False
        self.info: dict[str, Any] = {}
        self.mask: np.ndarray | None = None
        """The classes that the next action may choose, if the environment restricts them."""

    def reset(self, seed: int, snapshot: np.ndarray | None = None, mask: np.ndarray | None = None) -> np.ndarray:
        """Begin an episode: at a start state, or at a `snapshot` from an episode of this seed, where `mask` held."""
        self.steps, self.terminated, self.ended = 0, False, False
        try:
            result = self.env.reset(seed=seed)
        except Exception as error:
            self._fail(error)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise UserError(f"{self._name}'s reset must return (observation, info), as in Gymnasium.")
        if snapshot is None:
            return self._see(*result)
        flat, self.mask = self._see(self.env.get_wrapper_attr("restore")(snapshot), {}), mask
        return flat

    def hold(self, action: np.ndarray, step: Callable[[Any], Any] | None = None) -> Iterator[tuple[np.ndarray, float]]:
        """The observation and reward of each step, until the repeat or the episode ends, or a mask forbids the action.

        `step` stands in for the environment's, to watch it.
        """
        if not self.allows(action):
            raise RunError(f"The agent chose an action that {self._name} had masked, at step {self.steps}.")
        last, step = min(self.steps + self._action_repeat, self._step_limit), step or self.env.step
        convert = self.spaces.actions.to_environment
        own = convert(action)
        while True:
            if self._pixels:
                self._pixels.unseen = self.steps + 1 < last
            try:
                result = step(own.copy() if type(own) is np.ndarray else own)  # the environment may change it
            except Exception as error:
                self._fail(error)
            self.steps += 1
            try:
                observation, reward, terminated, truncated, info = result
                self.terminated = bool(terminated)
                self.ended = self.terminated or bool(truncated) or self.steps >= self._step_limit
            except (TypeError, ValueError):
                raise UserError(
                    f"{self._name}'s step must return (observation, reward, terminated, truncated, info), as in "
                    f"Gymnasium, with one boolean for each of the two flags. It returned {repr(result)[:200]}."
                ) from None
            yield self._see(observation, info), reward if type(reward) is float else self._number(reward)
            if self.ended or self.steps == last or not self.allows(action):
                return
            own = own if type(own) is np.ndarray else convert(action)

    def allows(self, action: np.ndarray) -> bool:
        return self.mask is None or not action[~self.mask].any()

    def _see(self, observation: Any, info: Any) -> np.ndarray:
        if not (info is None or isinstance(info, dict)):
            self._refuse(f"the info {repr(info)[:80]}", "It must be a dict.")
        self.info, self.mask, actions = info or {}, None, self.spaces.actions
        try:
            flat = self.spaces.flatten(observation)
            if (mask := self.info.get("action_mask")) is not None and actions.discrete_parts and not self.ended:
                self.mask = actions.flat_mask(mask)
        except UserError as error:
            raise UserError(f"{self._name}, at step {self.steps} of an episode: {error}") from error
        if problem := self.spaces.not_finite(flat):
            self._refuse(
                problem, "Observations must be finite and within ±1e15; gymnasium's TransformObservation can clip them."
            )
        return flat

    def _number(self, reward: Any) -> float:
        try:
            return float(reward.item() if hasattr(reward, "item") else reward)
        except (TypeError, ValueError, RuntimeError):
            self._refuse(
                f"the reward {repr(reward)[:80]}", "It must be one number, such as 0.0 where there is no task."
            )

    def _refuse(self, value: str, remedy: str) -> NoReturn:
        raise UserError(f"{self._name} gave {value} at step {self.steps} of an episode. {remedy}")

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, UserError | RunError):
            raise error
        if isinstance(error, control.PhysicsError):
            raise unstable(error) from error
        raise RunError(f"{self._name} raised {described(error)}, at step {self.steps} of an episode.") from error
