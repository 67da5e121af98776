"""The chain: one right action in every state, and a reward at the far end alone."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from tasks.errors import UserError

_FORWARD, _BACK, _THIRD = range(3)
_LONGEST, _TRAP_EVERY = 4096, 3


class Chain(gymnasium.Env[int, int]):
    """States 0 to `length` − 1, for at most 4 × `length` steps. Which action does what is shuffled in each state.

    Forward moves on, and the last state pays 1 and ends the episode. Back returns to 0, or with
    `step_back` moves one state. With `traps`, a third action stays put, except that in every
    third state it enters a trap, the extra state `length`, from which any action leads to 0.
    """

    def __init__(self, length: int = 20, traps: bool = False, step_back: bool = False, layout: int = 0) -> None:
        if not 2 <= length <= _LONGEST:
            raise UserError(f"a chain has from 2 to {_LONGEST} states, not {length}.")
        self.observation_space, self.action_space = Discrete(length + traps), Discrete(2 + traps)  # type: ignore[assignment]
        self._last, self.horizon = length - 1, 4 * length
        random = np.random.default_rng(layout)
        self._next = []
        for state in range(length):
            third = length if state % _TRAP_EVERY == _TRAP_EVERY - 1 else state
            moves = {_FORWARD: state + 1, _BACK: max(state - 1, 0) if step_back else 0, _THIRD: third}
            self._next.append([moves[move] for move in random.permutation(2 + traps)])
        self._next.append([0, 0, 0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._steps = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self._state = state = self._next[self._state][action]
        self._steps += 1
        solved = state == self._last
        return state, float(solved), solved, self._steps >= self.horizon and not solved, {"coverage_cell": (state,)}

    def snapshot(self) -> np.ndarray:
        return np.array([self._state, self._steps])

    def restore(self, snapshot: np.ndarray) -> int:
        self._state, self._steps = map(int, snapshot)
        return self._state
