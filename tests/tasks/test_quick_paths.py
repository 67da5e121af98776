"""Each short cut in stepping and relabelling gives exactly what the plain path gives."""

import dataclasses
from contextlib import closing
from math import inf, nan

import numpy as np
import pytest
from dm_control.suite import walker
from dm_control.utils import rewards as theirs
from gymnasium.spaces import Box, Dict, flatten, unflatten

from tasks.envs import dmc, registry
from tasks.envs.recorder import Recorder
from tasks.errors import RunError
from tasks.physics.scene import SceneState
from tasks.physics.tolerance import tolerance
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller
from tasks.spaces.observations import Spaces
from tests.tasks.test_relabel import record_with

TASKS = [(domain, task) for domain, task in dmc.suite.ALL_TASKS if task != "escape"]  # escape needs OpenGL


@pytest.mark.parametrize(("domain", "task"), [each for each in TASKS if each[0] != "dog" or each[1] == "fetch"])
def test_steps_and_labels_are_dm_controls_to_the_bit(domain, task):
    environment, plain = registry.resolve(f"dmc/{domain}-{task}"), dmc.suite.load(domain, task, {"random": 0})
    with closing(Recorder(environment, 1, 1000)) as recorder:
        episode = record_with(recorder, repeat=2, actions=15, seed=0)
    plain.task.random.seed(np.random.default_rng(0).integers(2**32))
    plain.reset()
    steps = [plain.step(action) for action in episode.actions.repeat(2, 0)]
    observations = [np.concatenate(list(step.observation.values()), axis=None) for step in steps]
    np.testing.assert_array_equal(episode.step_observations[1:], observations)
    np.testing.assert_array_equal(episode.step_rewards, [step.reward for step in steps])

    built_in = Reward("task", "task", "")
    own = dataclasses.replace(built_in, reads="physics", function=plain.task.get_reward)
    for reward in (built_in, own):
        with closing(Labeller([reward], environment)) as label:
            np.testing.assert_array_equal(label(episode)[:, 0], episode.rewards)


@pytest.mark.parametrize("sigmoid", ["gaussian", "linear", "quadratic", "long_tail"])
@pytest.mark.parametrize(("bounds", "margin"), [((0, 0), 1), ((1.2, inf), 0.6), ((-1, 0.5), 0), ((-inf, 0.0), 0.3)])
def test_tolerance_is_dm_controls(sigmoid, bounds, margin):
    values = np.r_[np.random.default_rng(0).normal(size=3000), 0, 1.2, -1, 1e200, inf, -inf, nan]
    others = [np.array(0.3), np.float32(0.3), 2, np.ones((2, 2)), np.empty(0), values]
    with np.errstate(all="ignore"):
        for x in [*values, *values[:50].tolist(), *np.array_split(values, 1000), *others]:
            ours, expected = (each(x, bounds, margin, sigmoid, 0.2) for each in (tolerance, theirs.tolerance))
            assert type(ours) is type(expected) and np.array_equal(ours, expected, equal_nan=True), x


@pytest.mark.parametrize(
    "arguments",
    [{"bounds": (1, 0)}, {"margin": -1}, {"margin": 1, "value_at_margin": 0}, {"margin": 1, "sigmoid": "s"}],
)
def test_tolerance_refuses_what_dm_control_does(arguments):
    with pytest.raises(ValueError):
        tolerance(0.0, **arguments)


def test_the_module_that_users_import_is_left_alone():
    dmc.SuiteEnv("walker", "walk")
    assert walker.rewards is theirs and type(walker.walk().task) is walker.PlanarWalker


def test_remembered_names_index_as_dm_controls_do():
    ours, plain = dmc.SuiteEnv("walker", "walk").physics, walker.walk().physics
    rows, numbers = ["torso", "left_foot"], np.array([1, 2])
    for _ in range(3):
        for key in ("torso", ("torso", "z"), rows, (slice(1, None), ["x", "z"]), numbers, 1, True, (numbers, "z")):
            np.testing.assert_array_equal(ours.named.data.xpos[key], plain.named.data.xpos[key], strict=True)
        rows.reverse()
        numbers[:] = numbers[::-1].copy()
    ours.named.data.xpos["torso"][0] = 7
    assert ours.data.xpos[1, 0] == 7
    with pytest.raises(KeyError):
        ours.named.data.xpos["nose"]


def test_a_change_to_any_field_of_the_model_is_put_back():
    model = dmc.SuiteEnv("quadruped", "fetch").mujoco_simulator.model
    fields = (scene := SceneState(model)).fields
    before, put_back = fields.read(), scene.guard()
    for name, array in fields.arrays.items():
        if array.flags.writeable and not name.startswith("opt."):
            array.reshape(-1).view(np.uint8)[-1] ^= 1
            put_back()
            assert fields.read() == before, name
    for name in (name for name in dir(model.opt) if not name.startswith("_")):
        setattr(model.opt, name, getattr(model.opt, name) + 1)
        put_back()
        assert fields.read() == before, name


def test_a_dict_of_boxes_is_flattened_and_unflattened_as_by_gymnasium():
    space = Dict([("z", Box(-1, 1, (2, 3))), ("a", Box(-1, 1, (), np.float64)), ("n", Box(0, 9, (2,), np.int64))])
    ours, value = Spaces(space, Box(-1, 1)), space.sample()
    np.testing.assert_array_equal(flat := ours.flatten(value), flatten(space, value), strict=True)
    for (key, part), expected in zip(ours.unflatten(flat).items(), unflatten(space, flat).items(), strict=True):
        assert key == expected[0] and not np.shares_memory(part, flat)
        np.testing.assert_array_equal(part, expected[1], strict=True)


def test_an_unstable_step_is_still_reported():
    with closing(Recorder(registry.resolve("dmc/walker"), 1, 1000)) as recorder:
        recorder.reset(0)
        recorder.env.physics.data.qvel[:] = 1e30
        with pytest.raises(RunError, match=r"unstable.*BADQ"):
            recorder.step(np.zeros(6, np.float32))
