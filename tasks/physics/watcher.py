"""Watching a MuJoCo simulation that the user's code steps, and storing what is needed to restore each step."""

import ctypes
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from itertools import product
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from tasks.episodes import Episode, Patches
from tasks.errors import RunError
from tasks.physics.libraries import mujoco
from tasks.physics.replay import STATE, Changes, Recipe, apply, replay_step, usual_recipe
from tasks.physics.scene import Fields, SceneState, mechanics
from tasks.physics.simulator import Simulator, no_callbacks

_INPUTS = ("ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat", "eq_active", "userdata")
_STATE_FIELDS = {"time", "qpos", "qvel", "act", "history", "qacc_warmstart", "plugin_state", *_INPUTS}
_DIVERGED = [int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC")]
_PLAIN = (Number, str, list, tuple, dict, np.generic)
_OF_DM_CONTROL = ("_warnings", "_new_warnings", "_sensor_types_to_names", "_hinge_names")
"""The buffers and caches among the attributes of its `Physics` classes."""


def unstable(detail: object = "") -> RunError:
    return RunError(
        f"The simulation became unstable. A shorter timestep or weaker actuators usually mend that. {detail}"
    )


class Trace:
    """The simulator's side of an episode, for our own environments: they hand over each step's snapshot."""

    def __init__(self, simulator: Simulator, env: Any, varying: Collection[str] = ()) -> None:
        self._simulator, self._env = simulator, env
        self._scenes = SceneState(simulator.model, varying)

    def begin(self) -> None:
        self.scene = self._scenes.capture()
        self.snapshots: list[np.ndarray] = []

    def resume(self, episode: Episode) -> None:
        """Go on with `episode`. Call this after `begin`, once the environment is restored to the episode's end."""
        self.scene, self.snapshots = episode.scene, list(episode.snapshots)

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self.snapshots.append(self._env.unwrapped.before_last_sub_step.copy())
        return result

    def patches(self) -> Patches:
        return {}


class _Guess(NamedTuple):
    """How the environment may have ended its step."""

    recipe: Recipe
    late_inputs: bool = False
    """It set the controls after the last sub-step began, as `mj_step1` and `mj_step2` allow."""
    edits: bool = False
    """It changed the state after that sub-step, and before the rest of the recipe."""


class _Attempt(NamedTuple):
    """What a guess left to be patched. Attempts sort by their first two fields."""

    contacts_differ: bool
    size: int
    guess: _Guess
    snapshot: np.ndarray
    edits: Changes
    rest: Changes


_ENDINGS = [
    Recipe.STEP | derived | forces
    for derived in (Recipe(0), Recipe.STEP1, Recipe.FORWARD, Recipe.KINEMATICS)
    for forces in (Recipe(0), Recipe.BODY_FORCES)
]
_GUESSES = [_Guess(Recipe.FORWARD), *(_Guess(*each) for each in product(_ENDINGS, (False, True), (False, True)))]


class Watcher(Trace):
    """Calls the environment's own `step`, and then restores that step in data of its own, as relabelling will.

    Every value in which the two differ is stored as a patch. What no patch can hold is marked as unknown.
    """

    def __init__(self, simulator: Simulator, env: Any, varying: Collection[str] = ()) -> None:
        super().__init__(simulator, env, varying)
        self._guess, self._settled = _Guess(usual_recipe(simulator)), set[tuple[Any, ...]]()
        self._size = mujoco.mj_stateSize(simulator.model, STATE)
        self._loaded_attributes = _attributes(simulator.physics)
        self._data: Any = None
        self._bind()

    def begin(self) -> None:
        self._rows: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self._recipe, self._stale = usual_recipe(self._simulator), set[str]()
        fits = self._bind()
        super().begin()
        self._model_reading, self._assets = self._scenes.fields.read(), self._scenes.asset_sums()
        self._note("checksum", sum(mechanics(self._scenes.model).values()))
        if not fits:
            self._note("unknown/model")

    def resume(self, episode: Episode) -> None:
        # The user's snapshot need not hold the model, so all that ever changed in it is stored again.
        changed = [name.removeprefix("model/") for name in episode.patches if name.startswith("model/")]
        self._stale, self._recipe = {*self.scene, *episode.scene, *changed}, Recipe(0)
        self._rows = defaultdict(list, {name: [rows] for name, rows in episode.patches.items()})
        super().resume(episode)

    def step(self, action: Any) -> Any:
        data = self._simulator.data
        warnings = data.warning.number[_DIVERGED]
        result, states = _observed(self._env.step, action, data)
        # MuJoCo resets a simulation that diverges. Unless the environment noticed, that would pass for a transition.
        if (data.warning.number[_DIVERGED] > warnings).any() and not (result[2] or result[3]):
            raise unstable()
        if not self._bind():
            self._note("unknown/model")
            self.snapshots.append(np.zeros(self._size))
            return result
        self._keep_model_changes()
        for name, value in _attributes(self._simulator.physics).items():
            if value != self._loaded_attributes.get(name):
                self._note(f"unknown/physics.{name}")
        with no_callbacks():
            best = self._best_attempt(self._last_sub_step(states))
        if best.guess.recipe != self._recipe:
            self._recipe = best.guess.recipe
            self._add("recipe", np.zeros(1), np.array([self._recipe]))
        for kind, changes in (("edit", best.edits), ("data", best.rest)):
            for name, change in changes.items():
                self._add(f"{kind}/{name}", *change)
        if best.contacts_differ:
            self._note("unknown/contacts")
        self.snapshots.append(best.snapshot)
        return result

    def patches(self) -> Patches:
        if self._scenes.asset_sums() != self._assets:
            self._rows.setdefault("unknown/model", [np.zeros((1, 3))])
        return {name: np.concatenate(rows) for name, rows in self._rows.items()}

    def _bind(self) -> bool:
        """Follow the environment's present model and data. False if they no longer fit those that it loaded."""
        data = self._simulator.data
        if data is not self._data:
            if not self._scenes.follow(data.model):
                return False
            self._data, self._copy = data, mujoco.MjData(data.model)
            names = ["time", *(name for name in dir(self._copy) if _is_compared(self._copy, name))]
            self._live, self._restored = Fields(data, names), Fields(self._copy, names)
        return True

    def _keep_model_changes(self) -> None:
        fields = self._scenes.fields
        before, self._model_reading = self._model_reading, fields.read()
        changed = fields.differences(before, self._model_reading)
        changed |= {name: np.arange(fields.arrays[name].size) for name in self._stale if name in fields.arrays}
        self._stale = set()
        for name, indices in changed.items():
            self._add(f"model/{name}", indices, fields.arrays[name].flat[indices])

    def _last_sub_step(self, states: list[np.ndarray]) -> np.ndarray:
        """The last state that is a whole timestep old, which passes over Runge-Kutta's stages. Time comes first."""
        latest = self._data.time - 0.75 * self._data.model.opt.timestep
        fitting = [state for state in states if state.size == self._size]
        candidates = [state for state in fitting if state[0] < latest] or fitting
        return candidates[-1] if candidates else _state(self._data)

    def _best_attempt(self, start: np.ndarray) -> _Attempt:
        """Try the last step's guess. Only if it leaves a new kind of difference are all the others tried too."""
        live = self._live.read()
        best = self._attempt(self._guess, start, live)
        if (best.size or best.contacts_differ) and _kind(best) not in self._settled:
            attempts = [best, *(self._attempt(guess, start, live) for guess in _GUESSES)]
            best = min(attempts, key=lambda attempt: attempt[:2])
            self._guess = best.guess
            self._settled.add(_kind(best))
        return best

    def _attempt(self, guess: _Guess, start: np.ndarray, live: bytes) -> _Attempt:
        copy, edits = self._copy, Changes()
        snapshot = start if Recipe.STEP in guess.recipe else _state(self._data)
        if guess.late_inputs:
            mujoco.mj_setState(copy.model, copy, start, STATE)
            for name in _INPUTS:
                getattr(copy, name)[...] = getattr(self._data, name)
            snapshot = _state(copy)

        def differences() -> Changes:
            found = self._live.differences(live, self._restored.read())
            return {name: (indices, self._live.arrays[name].flat[indices]) for name, indices in found.items()}

        def edit() -> None:
            edits.update((name, change) for name, change in differences().items() if name in _STATE_FIELDS)
            apply(copy, edits)

        replay_step(copy, snapshot, guess.recipe, edit if guess.edits else None)
        rest = differences()
        # After mj_step1, which is how dm_control ends a step, the contacts' forces are not computed yet.
        unsolved = Recipe.STEP1 in guess.recipe and (not rest or getattr(self._simulator.physics, "legacy_step", False))
        size = sum(len(indices) for indices, _ in (*edits.values(), *rest.values()))
        return _Attempt(not _same_contacts(self._data, copy, not unsolved), size, guess, snapshot, edits, rest)

    def _add(self, name: str, indices: np.ndarray, values: np.ndarray) -> None:
        rows = np.empty((len(indices), 3))
        rows[:, 0], rows[:, 1], rows[:, 2] = len(self.snapshots), indices, values
        self._rows[name].append(rows)

    def _note(self, name: str, value: float = 1) -> None:
        """Add a patch of one value, unless this episode already has one of that name."""
        if name not in self._rows:
            self._add(name, np.zeros(1), np.array([value]))


def _observed(step: Callable[[Any], Any], action: Any, data: Any) -> tuple[Any, list[np.ndarray]]:
    """The result of `step`, and the states that `data` passed through, seen from a callback that MuJoCo has free.

    It is a C callback, because MuJoCo cannot compile a model while one in Python is installed. ctypes would drop an
    exception from it, so it resumes a generator, which can catch a Ctrl-C that arrived during the physics.
    """
    states, caught = [_state(data)], list[BaseException]()

    def listen() -> Generator[None, Any, None]:
        while True:
            try:
                yield
                states.append(_state(data))
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                caught.append(error)

    slot = next((name for name in ("control", "passive") if not getattr(mujoco, f"get_mjcb_{name}")()), None)
    if slot is None:
        return step(action), states
    next(listener := listen())
    install, callback = getattr(mujoco, f"set_mjcb_{slot}"), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(listener.send)
    install(callback)
    try:
        result = step(action)
    finally:
        if getattr(mujoco, f"get_mjcb_{slot}")() is callback:
            install(None)
    if caught:
        raise caught[0]
    return result, states


def _state(data: Any) -> np.ndarray:
    state = np.empty(mujoco.mj_stateSize(data.model, STATE))
    mujoco.mj_getState(data.model, data, state, STATE)
    return state


def _kind(attempt: _Attempt) -> tuple[Any, ...]:
    return attempt.guess, attempt.contacts_differ, tuple(attempt.edits), tuple(attempt.rest)


def _is_compared(fresh: Any, name: str) -> bool:
    """Every physical quantity of a fixed size. Those that grow with the contacts are empty in fresh data."""
    value = None if name.startswith(("_", "solver_", "efm_")) else getattr(fresh, name)
    return isinstance(value, np.ndarray) and value.size > 0 and (value.dtype.kind == "f" or name == "eq_active")


def _same_contacts(live: Any, restored: Any, with_forces: bool) -> bool:
    if (live.ncon, live.nefc) != (restored.ncon, restored.nefc):
        return False
    pairs = [(live.efc_force, restored.efc_force)] if with_forces and live.nefc else []
    if live.ncon:
        ours, theirs = restored.contact, live.contact
        pairs += [(getattr(ours, name), getattr(theirs, name)) for name in ("geom", "dist", "pos", "frame")]
    return all(one.tobytes() == other.tobytes() or np.allclose(one, other, 1e-9, 1e-12) for one, other in pairs)


def _attributes(physics: Any) -> dict[str, bytes]:
    """The plain values that the user keeps on a `Physics`. A reward can read them, and no snapshot holds them."""
    found = {}
    for name, value in vars(physics).items() if physics else ():
        # A view is most likely one of MuJoCo's own arrays, which are restored.
        is_plain = isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and value.flags.owndata)
        if is_plain and not name.startswith(_OF_DM_CONTROL) and name != "_contexts":
            with suppress(Exception):
                found[name] = pickle.dumps(value)
    return found
