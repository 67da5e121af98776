"""Telling environments apart by what they do: by their model, their resets, and their answers to stored actions.

A difference counts only if the environment repeats it, so one that is random is never taken for another.
"""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, TypedDict

import numpy as np

from tasks.envs.dmc import ControlEnv, DmEnv
from tasks.envs.registry import EnvFactory, spaces_of
from tasks.envs.stepper import Stepper
from tasks.episodes import Episode
from tasks.physics.replay import Replayer
from tasks.physics.scene import SceneState, checksum, mechanics
from tasks.physics.simulator import simulator_of

_SEEDS, _REPEATS, _REPLAYED_STEPS = (0, 1), 3, 200
_ROUNDING = 1e-6
_MODEL, _RESET = "the MuJoCo model's ", "the first observation with seed "


class Identity(TypedDict):
    """What tells an environment from others, as the run's manifest holds it."""

    checksums: dict[str, float]
    """A checksum of each thing that two instances agreed on, by a description of that thing."""
    varying: list[str]
    """The arrays of the MuJoCo model that those instances loaded differently."""


def identify(environment: EnvFactory) -> Identity:
    """Identify an environment from two instances, made one after the other. They are reset, and never stepped."""
    (one, one_model), (other, other_model) = _look(environment), _look(environment)
    return {
        "checksums": {name: value for name, value in one.items() if _close(value, other.get(name))},
        "varying": [name for name, value in one_model.items() if value != other_model.get(name, value)],
    }


def differences(environment: EnvFactory, identity: Identity) -> list[str]:
    """What shows, with no step taken, that `environment` is not the identified one."""
    first, stored = _look(environment)[0], identity["checksums"]
    names = [name for name, value in first.items() if name in stored and not _close(value, stored[name])]
    for _ in range(_REPEATS if names else 0):
        again = _look(environment)[0]
        names = [name for name in names if _close(first[name], again.get(name))]
    arrays = [name.removeprefix(_MODEL) for name in names if name.startswith(_MODEL)]
    found = [f"the MuJoCo model differs in {', '.join(arrays)}"] if arrays else []
    found += [f"{name} differs" for name in names if not name.startswith((_MODEL, _RESET))]
    return found or ["the first observation after a reset differs" for _ in names[:1]]


def replay_differences(environment: EnvFactory, episodes: Sequence[Episode]) -> list[str]:
    """What shows, on taking the actions of a run's first episodes again, that `environment` is not theirs."""
    seen: list[_Fact] = []
    with closing(_replay(environment, episodes)) as facts:
        for fact, stored in zip(facts, _stored(episodes), strict=False):
            seen.append(fact)
            if not _same(fact, stored):
                break
        else:
            return []
    (step, name, here), (_, stored_name, there) = fact, stored
    # Another machine rounds differently, and a chaotic system soon makes that large. So the first difference decides.
    if name == stored_name and np.allclose(here, there, _ROUNDING, _ROUNDING, equal_nan=True):
        return []
    # A noisy rig shows itself in the same few steps. Rare noise takes whole replays.
    if not _repeats(environment, episodes, seen):
        return []
    whole = list(_replay(environment, episodes))
    if not all(_repeats(environment, episodes, whole) for _ in range(_REPEATS)):
        return []
    if name != stored_name:
        return [f"a stored episode now ends, or its action is masked, after step {step}"]
    index = int(np.nan_to_num(abs(here - there), nan=np.inf).argmax())
    name = episodes[0].spaces.name_of(int(np.flatnonzero(~episodes[0].spaces.is_pixel)[index])) if name == "" else name
    return [f"after step {step} of a stored episode, {name} was {there[index]:.6g} and is now {here[index]:.6g}"]


def restored_differences(environment: EnvFactory, episode: Episode) -> list[str]:
    """For a model file whose run stored no identity: its stored states must lead to its stored observations."""
    with closing(environment.bare()) as env:
        assert isinstance(env, ControlEnv)
        spaces, skipped = spaces_of(env), environment.view.noise
        steps = islice(Replayer(env.mujoco_simulator).steps(episode, {}), _REPLAYED_STEPS - 1)
        for step, restore in enumerate(steps, 1):
            restore()
            stored = episode.step_observations[step, : -skipped or None]
            if stored.size and not np.allclose(spaces.flatten(env.observe()), stored, 1e-5, 1e-7):
                return [f"the MuJoCo model no longer gives step {step} of a stored episode"]
    return []


def _look(environment: EnvFactory) -> tuple[dict[str, float], dict[str, int]]:
    """A new instance's checksums, and a hash of each array of its model."""
    with closing(environment.bare()) as env:
        inner, simulator, hashes = env.unwrapped, simulator_of(env), {}
        period = inner.control_period if isinstance(inner, DmEnv) else simulator and getattr(inner, "dt", None)
        found = {"the kind of simulator": float(bool(simulator))}
        if isinstance(period, float):
            found["the control period"] = period
        if simulator:
            found |= {_MODEL + name: value for name, value in mechanics(simulator.model).items()}
            scenes = SceneState(simulator.model)
            hashes = {name: hash(value.tobytes()) for name, value in scenes.fields.arrays.items()} | scenes.asset_sums()
        # A model file's starts are ours to change, and follow from its model.
        for seed in _SEEDS if environment.origin != "model file" else ():
            with suppress(Exception):  # whatever next uses the environment reports it
                found[f"{_RESET}{seed}"] = checksum(np.concatenate([[0], *_numbers(env.reset(seed=seed)[0])]))
        return found, hashes


def _numbers(observation: Any) -> Iterator[np.ndarray]:
    """The numbers in an observation. Text is left out, and so are images, which vary with the renderer."""
    if isinstance(observation, Mapping):
        observation = tuple(observation[key] for key in sorted(observation))
    if isinstance(observation, tuple):
        for part in observation:
            yield from _numbers(part)
    elif (array := np.asarray(observation)).dtype.kind in "biuf" and not (array.dtype == np.uint8 and array.ndim > 1):
        yield array.ravel()


_Fact = tuple[int, str, np.ndarray]
"""A step's number, what was seen there (no name for the observation's vector), and its values."""


def _repeats(environment: EnvFactory, episodes: Sequence[Episode], earlier: list[_Fact]) -> bool:
    with closing(_replay(environment, episodes)) as facts:
        return all(map(_same, earlier, facts))


def _replay(environment: EnvFactory, episodes: Sequence[Episode]) -> Generator[_Fact, None, None]:
    """Take each episode's actions again in a new instance, since the episode was its own instance's first."""
    for episode in episodes:
        with closing(environment.make()) as env:
            stepper = Stepper(env, environment.name, 1, _REPLAYED_STEPS)
            yield 0, "", stepper.spaces.split(stepper.reset(episode.seed))[0].astype(float)
            for step, turn in enumerate(episode.action_of_step[:_REPLAYED_STEPS], 1):
                allowed = stepper.allows(episode.unit_actions[turn])
                if not allowed and episode.action_masks is None:  # format 1 ignored masks
                    return
                if stepper.ended or not allowed:
                    yield step - 1, "the end", np.empty(0)
                    return
                ((flat, reward),) = stepper.hold(episode.unit_actions[turn])
                vector, pixels = stepper.spaces.split(flat)
                seen = pixels if step == episode.ends[turn] else None
                yield from _facts(step, vector, reward, stepper.terminated, seen)


def _stored(episodes: Sequence[Episode]) -> Iterator[_Fact]:
    for episode in episodes:
        yield 0, "", episode.step_observations[0].astype(float)
        for step, turn in enumerate(episode.action_of_step[:_REPLAYED_STEPS], 1):
            pixels = episode.frames[turn + 1] if step == episode.ends[turn] else None
            terminated = episode.terminated and step == episode.steps
            yield from _facts(step, episode.step_observations[step], episode.step_rewards[step - 1], terminated, pixels)


def _facts(step: int, vector: np.ndarray, reward: float, terminated: bool, pixels: np.ndarray | None) -> list[_Fact]:
    facts = [(step, "", vector.astype(float)), (step, "the reward", np.array([reward]))]
    facts.append((step, "terminated", np.array([float(terminated)])))
    return facts + ([(step, "a pixel", pixels.astype(float))] if pixels is not None and pixels.size else [])


def _same(one: _Fact, other: _Fact) -> bool:
    if one[1] == other[1] == "a pixel":  # renderers differ a little
        return bool(abs(one[2] - other[2]).mean() < 4)
    return one[:2] == other[:2] and np.array_equal(one[2], other[2], equal_nan=True)


def _close(one: float, other: float | None) -> bool:
    return other is not None and math.isclose(one, other, rel_tol=_ROUNDING / 10, abs_tol=1e-12)
