"""Putting a simulator back as it was at the end of a stored step.

A step's snapshot is the state before its last physics sub-step. Running that sub-step again gives contact forces,
touch sensors and body positions as the live simulator held them, which a forward pass from the end state would not.
Patches hold whatever else happened, and docs/runs.md lists their names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import IntFlag
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.physics.libraries import mujoco
from tasks.physics.scene import SceneState, mechanics, write
from tasks.physics.simulator import Simulator, new_physics, no_callbacks

STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)
Changes = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each of MuJoCo's arrays, flat indices and their values."""
USE_TRANSITIONS = "Write the reward as a function of (observation, action, next_observation)."
_OF_CONTACTS = ("contact", "ncon", "nefc", "efc_", "ptr")
"""The members of dm_control's `MjData` that lead to the list of contacts."""


class Recipe(IntFlag):
    """The MuJoCo calls that lead from a snapshot to the end of its step, in the order in which they are made."""

    STEP = 1
    KINEMATICS = 2
    STEP1 = 4
    FORWARD = 8
    BODY_FORCES = 16


_CALLS = {
    Recipe.KINEMATICS: mujoco.mj_kinematics,
    Recipe.STEP1: mujoco.mj_step1,
    Recipe.FORWARD: mujoco.mj_forward,
    Recipe.BODY_FORCES: mujoco.mj_rnePostConstraint,
}
DM_CONTROL, GYMNASIUM = Recipe.STEP | Recipe.STEP1, Recipe.STEP | Recipe.BODY_FORCES


def usual_recipe(simulator: Simulator) -> Recipe:
    return GYMNASIUM if simulator.physics is None else DM_CONTROL


def replay_step(data: Any, snapshot: np.ndarray, recipe: int, edit: Callable[[], None] | None = None) -> None:
    """`edit` changes the state after the sub-step, and before anything is derived from it."""
    model, (steps, calls) = data.model, _calls_of(recipe)
    mujoco.mj_resetData(model, data)  # what the recipe does not compute must not be left over from another step
    mujoco.mj_setState(model, data, snapshot, STATE)
    if steps:
        mujoco.mj_step(model, data)
    if edit:
        edit()
    for call in calls:
        call(model, data)


@cache
def _calls_of(recipe: int) -> tuple[bool, list[Callable[[Any, Any], None]]]:
    return bool(recipe & Recipe.STEP), [call for flag, call in _CALLS.items() if recipe & flag]


def apply(struct: Any, changes: Changes) -> None:
    for name, (indices, values) in changes.items():
        write(struct, name, indices, values)


class Replayer:
    """Takes over the model and the `Physics` of an environment that is not used again."""

    def __init__(self, simulator: Simulator) -> None:
        self.physics, self._usual = simulator.physics or new_physics(simulator.model), usual_recipe(simulator)
        self._wrapped, self._data = self.physics.data, self.physics.data.ptr
        self._classes = type(self.physics), type(self._wrapped)
        self.scene = SceneState(self._data.model)

    def steps(self, episode: Episode, constants: Changes, only_read: bool = False) -> Iterator[Callable[[], None]]:
        """For each step, a function that puts `physics` as it was after that step, whatever was done to it since.

        `constants` replace entries of the episode's scene. With `only_read`, the caller promises to change nothing.
        """
        self._begin(episode)
        model, recipe = self._data.model, int(self._usual)
        apply(model, constants)
        if only_read and not episode.patches and recipe == DM_CONTROL:
            mujoco.mj_resetData(model, self._data)
            yield from (partial(_step_again, model, self._data, snapshot) for snapshot in episode.snapshots)
            return
        patches, put_back = _by_step(episode), self.scene.guard()

        def restore(snapshot: np.ndarray, recipe: int, own: dict[str, Changes], put_back: Callable[[], None]) -> None:
            put_back()
            if not episode.patches:  # format 1 was recorded with the callbacks in place
                return replay_step(self._data, snapshot, recipe)
            with no_callbacks():
                replay_step(self._data, snapshot, recipe, partial(apply, self._data, own.get("edit", {})))
            return apply(self._data, own.get("data", {}))

        for step, snapshot in enumerate(episode.snapshots):
            own = patches.get(step, {})
            if "recipe" in own:
                recipe = int(own["recipe"][""][1][0])
            if "model" in own:
                put_back()
                apply(model, own["model"])
                put_back = self.scene.guard()
            yield partial(restore, snapshot, recipe, own, put_back)

    def close(self) -> None:
        self.physics.__class__, self._wrapped.__class__ = self._classes
        self.scene.restore({})

    def _begin(self, episode: Episode) -> None:
        unknown = [name.removeprefix("unknown/") for name in episode.patches if name.startswith("unknown/")]
        if "model" in unknown:
            raise UserError(
                "The environment replaced its MuJoCo model by one of another size, or changed a mesh or texture within "
                f"an episode, so its simulator cannot be restored. {USE_TRANSITIONS}"
            )
        if episode.steps and not (episode.patches or episode.snapshots.any()):
            raise UserError(f"This run stored no simulator states. Explore again. Or: {USE_TRANSITIONS}")
        if episode.steps and episode.snapshots.shape[1] != mujoco.mj_stateSize(self._data.model, STATE):
            raise UserError("The stored simulator states do not fit the environment, or the installed MuJoCo.")
        self.close()
        self.physics._data = self._wrapped  # closing the environment may have freed it
        self.scene.restore(episode.scene)
        if "checksum" in episode.patches:
            restored = sum(mechanics(self._data.model).values())
            if not np.isclose(restored, episode.patches["checksum"][0, 2], rtol=1e-9, atol=0):
                raise UserError(
                    "The environment's MuJoCo model is not the one that this episode ran in. If the environment draws "
                    f"its model at random, do that in reset. Or: {USE_TRANSITIONS}"
                )
        _forbid(self.physics, [name.removeprefix("physics.") for name in unknown if name.startswith("physics.")])
        if "contacts" in unknown:
            _forbid(self._wrapped, [name for name in dir(self._wrapped) if name.startswith(_OF_CONTACTS)], "data.")


def _step_again(model: Any, data: Any, snapshot: np.ndarray) -> None:
    """`replay_step` for data that only such calls have written, so that nothing can be left over in it."""
    mujoco.mj_setState(model, data, snapshot, STATE)
    mujoco.mj_step(model, data)
    mujoco.mj_step1(model, data)


def _by_step(episode: Episode) -> dict[int, dict[str, Changes]]:
    """Each step's patches, by the two parts of their names."""
    steps: dict[int, dict[str, Changes]] = defaultdict(lambda: defaultdict(dict))
    for name, rows in episode.patches.items():
        kind, _, field = name.partition("/")
        for part in np.split(rows, np.flatnonzero(np.diff(rows[:, 0])) + 1):
            steps[int(part[0, 0])][kind][field] = part[:, 1].astype(int), part[:, 2]
    return steps


def _forbid(instance: Any, names: list[str], prefix: str = "") -> None:
    """Make reading these members an error, so that only the rewards which depend on them are refused."""

    def refuse(name: str, _: Any) -> NoReturn:
        raise UserError(
            f"physics.{prefix}{name} cannot be restored as the live environment held it. Keep such values in MuJoCo's "
            f"model or data, and change them before the physics steps. Or: {USE_TRANSITIONS}"
        )

    if names:
        members = {name: property(partial(refuse, name)) for name in names}
        instance.__class__ = type.__new__(type(type(instance)), type(instance).__name__, (type(instance),), members)
