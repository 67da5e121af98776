"""What an environment returns is stored as given or refused, its masks are obeyed, and one rig is opened once."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import worldmodel as wm
from tasks import workers
from tasks.envs import registry
from tasks.envs.wrappers import ObservationConfig
from tasks.errors import UserError
from tasks.spaces.actions import Actions
from tests.environments import Dot, Slider
from tests.tasks.test_watching import Design, Plain, labels, record
from worldmodel.evaluation.exploration_stats import stats
from worldmodel.exploration import preflight
from worldmodel.exploration.probe import probe
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import from_preset

BRIEFLY = {"preset": "tiny", "steps": 80, "collect.prefill": 40, "adapt.updates": 2, "adapt.reward_updates": 4}


class Giving(gymnasium.Env):
    """Its steps return whatever it is told to."""

    action_space = Discrete(2)

    def __init__(self, space, observation, rest=(0.0, False, False, {})):
        self.observation_space, self.result = Dict(eye=space), ({"eye": observation}, *rest)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


def one_step(*arguments):
    return record(registry.resolve(partial(Giving, *arguments)), actions=1)[0]


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(-1, 1, (2,), np.int32), [1, 0.7], "holds 0.7"),
        (Box(0, 255, (2,), np.uint8), [-3, 4], "holds -3"),
        (Discrete(4), -1, "holds -1"),
        (Discrete(4, start=1), 5, "holds 5"),
        (MultiDiscrete([2, 3]), [2, 0], "holds 2"),
        (MultiBinary(2), np.int8([0, 2]), "holds 2"),
        (Box(0, 255, (8, 8, 3), np.uint8), np.zeros((3, 8, 8), np.uint8), r"has 192 values in the shape \(3, 8, 8\)"),
        (Box(0, 1), None, "is None"),
    ],
)
def test_an_observation_that_would_be_changed_is_refused_by_key_and_step(space, value, message):
    with pytest.raises(UserError, match=rf"at step 1 of an episode: observation\['eye'\] {message}"):
        one_step(space, value)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Box(-1, 1), [-1e9]),
        (Box(0, 5, (2,), np.int32), [2.0, 9.0]),
        (Discrete(3), np.array([2])),
        (MultiBinary(1), [True]),
    ],
)
def test_an_observation_that_fits_its_type_is_stored_as_given(space, value):
    np.testing.assert_array_equal(np.ravel(one_step(space, value).observations[1]["eye"]), value)


@pytest.mark.parametrize(
    ("value", "rest", "message"),
    [
        (1e20, (0.0, False, False, {}), r"gave 1.*e\+20 in observation\['eye'\] at step 1"),
        (0, (None, False, False, {}), "gave the reward None at step 1"),
        (0, (np.zeros(2), False, False, {}), "gave the reward array"),
        (0, (0.0, False, {}), r"must return \(observation, reward, terminated, truncated, info\)"),
        (0, (0.0, False, False, "ok"), "gave the info 'ok'"),
    ],
)
def test_a_wrong_step_result_is_named(value, rest, message):
    with pytest.raises(UserError, match=message):
        one_step(Box(0, 1), [value], rest)


def test_an_array_of_one_reward_and_no_info_are_ordinary():
    assert one_step(Box(0, 1), [0], (np.float32([1.5]), np.array([False]), False, None)).rewards == [1.5]


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(3, start=5), np.int8([1, 0, 1]), [1, 0, 1]),
        (MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 1, 0])), [0, 1, 1, 1, 0]),
        (MultiDiscrete([2, 3]), [False, True, True, True, False], [0, 1, 1, 1, 0]),
        (MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (Dict(a=Box(0, 1), b=Tuple([Discrete(2)])), {"b": ([0, 1],)}, [1, 0, 1]),
    ],
)
def test_masks_take_gymnasiums_forms(space, mask, flat):
    np.testing.assert_array_equal(Actions(space).flat_mask(mask), flat)


@pytest.mark.parametrize(("mask", "message"), [([0, 0], "allows no action"), ([1], "needs 2 values")])
def test_a_mask_that_cannot_be_obeyed_is_refused(mask, message):
    with pytest.raises(UserError, match=message):
        Actions(Discrete(2)).flat_mask(mask)


class Rig(gymnasium.Env):
    """Only one can be open. It allows two of its four actions, which change every other step, and none at the end."""

    observation_space, action_space, render_mode, is_open = Discrete(9), Discrete(4), "rgb_array", False

    def __init__(self):
        assert not Rig.is_open
        Rig.is_open = True

    def close(self):
        Rig.is_open = False

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {"action_mask": self.mask()}

    def step(self, action):
        assert self.mask()[action]
        self.steps += 1
        return self.steps, float(action), False, self.steps == 8, {"action_mask": self.mask()}

    def mask(self):
        return np.roll(np.int8([1, 1, 0, 0]), self.steps // 2) * (self.steps < 8)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)

    def snapshot(self):
        return np.array([self.steps])

    def restore(self, snapshot):
        self.steps = int(snapshot[0])
        return self.steps


def test_one_masked_rig_is_explored_resumed_evaluated_and_filmed(tmp_path):
    options = BRIEFLY | {"out": tmp_path / "run", "action_repeat": 3, "collect.envs": 1}
    wm.explore(Rig, **options)
    run = wm.explore(Rig, **options | {"steps": 100})
    assert next(run.episodes()).action_masks[0].tolist() == [True, True, False, False]
    policy = run.adapt("env")
    assert len(policy.evaluate(3).returns) == len(policy.random_baseline(3).returns) == 3
    policy.video()
    assert not Rig.is_open


@pytest.mark.parametrize(
    "settings",
    [
        {"explorer": "count", "learner": "tabular"},
        {"explorer": "rnd", "learner": "dqn", "dqn.batch": 8},
        {"explorer": "go-explore", "task_weight": 1, "go_explore.robustify_every": 8},
    ],
)
def test_model_free_explorers_obey_masks(settings, tmp_path):
    assert wm.explore(Rig, out=tmp_path / "run", preset="tiny", steps=80, **settings).info()["steps"] == 80


def test_a_reward_of_images_is_refused_where_steps_had_none():
    def brighter(observation, action, after):
        return float(after[:, :8].sum()) - float(observation[:, :8].sum())

    environment = registry.resolve(Dot)
    assert labels(environment, record(environment), brighter).any()
    held = record(environment, repeat=3)
    np.testing.assert_allclose(labels(environment, held, lambda _, action, __: action[0]), 3 * held[0].actions)
    with pytest.raises(UserError, match=r"depends on the images.*--action-repeat 1"):
        labels(environment, held, brighter)


def test_text_is_no_obstacle_when_only_images_are_seen():
    class Worded(Giving):
        render_mode, render = "rgb_array", Rig.render

    environment = registry.resolve(partial(Worded, Text(3), "go"), view=ObservationConfig("pixels", (8, 8)))
    assert probe(environment).spaces.pixel_size == 192


def unranged():
    env = Plain(Design())
    env.model.actuator_ctrllimited, env.action_space = 0, Box(0, 0)
    return env


def asserting(token=None):
    assert token == "right"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: gymnasium.wrappers.NormalizeObservation(Slider()), "NormalizeObservation.*Remove it"),
        (type("Stuck", (Slider,), {"action_space": Box(0, 0)}), "only one action"),
        (unranged, "no ctrlrange.*number 0"),
        (asserting, r"AssertionError at .*test_stepping.py, line \d+: assert"),
    ],
)
def test_a_useless_setup_is_refused_with_its_remedy(env, message):
    with pytest.raises(UserError, match=message):
        probe(registry.resolve(env))


def test_no_message_repeats_a_token():
    with pytest.raises(UserError, match="unexpected keyword argument 'key'") as raised:
        registry.resolve("Pendulum-v1", {"key": "hunter22"}).make()
    assert "hunter22" not in str(raised.value)


STANDING = """<mujoco><worldbody><geom type="plane" size="1 1 .1"/>
<body pos="0 0 .1"><freejoint/><geom type="box" size=".05 .05 .02"/>
<body><joint name="leg" axis="0 1 0"/><geom type="box" pos="0 0 -.09" size=".2 .02 .01"/></body>
<body pos="0 0 .05"><joint name="finger" type="slide" axis="1 0 0" range=".01 .04"/><geom size=".01"/></body></body>
</worldbody><actuator><position joint="finger" inheritrange="1"/></actuator></mujoco>"""


def test_a_model_file_starts_only_where_it_could_be(tmp_path):
    (tmp_path / "robot.xml").write_text(STANDING)
    env, starts = wm.make_env(str(tmp_path / "robot.xml")), []
    for seed in range(50):
        starts.append(env.reset(seed=seed)[0]["qpos"])
        assert env.physics.data.contact.dist.min(initial=0) > -1e-3
    *_, leg, finger = np.transpose(starts)
    assert 0.01 <= finger.min() < finger.max() <= 0.0115
    assert 0.02 < leg.std() < 0.05


def test_tied_joints_stay_tied_and_leave_the_others_their_noise(tmp_path):
    tie = '<equality><joint joint1="leg" joint2="finger" polycoef="-.01 1 0 0 0"/></equality><actuator>'
    (tmp_path / "robot.xml").write_text(STANDING.replace("<actuator>", tie))
    env = wm.make_env(str(tmp_path / "robot.xml"))
    x, *_, leg, _ = np.transpose([env.reset(seed=seed)[0]["qpos"] for seed in range(20)])
    assert not leg.any()
    assert x.std() > 0.005


def test_only_our_own_noise_is_left_out_of_coverage():
    def cells(noise):
        def make():
            space = Dict(noise=Box(-2, 2, (1,)))
            return gymnasium.wrappers.TransformObservation(Slider(), lambda x: {"noise": x}, space)

        return record(registry.resolve(make, view=ObservationConfig(noise=noise)))[0].cells

    assert cells(0).shape == (6, 1)
    np.testing.assert_array_equal(cells(3), cells(0))


def test_the_tv_maze_has_a_tv_share_by_its_gymnasium_id():
    name = "worldmodel/TvMaze-v0"
    assert stats(record(registry.resolve(name)), name).tv_share is not None


@pytest.mark.parametrize(
    "setting", ["model.units", "model.ensemble_members", "actor.starts", "train.batch", "collect.envs"]
)
def test_a_huge_setting_is_refused_by_name(setting, tmp_path):
    config = from_preset("tiny").override({setting: 10**10, "learner": "imagination"})
    with pytest.raises(UserError, match=rf"of memory.*Lower.*{setting}"):
        preflight.check_room(probe(registry.resolve(Slider)), config, RunFolder(tmp_path), 0)


def test_huge_noise_is_refused_before_it_is_allocated():
    with pytest.raises(UserError, match="noise cannot be"):
        wm.make_env(Slider, noise=10**12)


def test_the_stated_need_counts_meshes_and_short_episodes_and_no_images_on_the_gpu(tmp_path, monkeypatch):
    found = probe(registry.resolve(Dot))
    config = from_preset("tiny").override({"learner": "imagination", "steps": 10**6, "compute.memory": 10**11})
    plain = preflight.check_room(found, config, RunFolder(tmp_path), 0)
    meshed = preflight.check_room(found._replace(instance_bytes=10**9), config, RunFolder(tmp_path), 0)
    assert meshed.memory - plain.memory > 0.9e9 * config.collect.envs
    assert plain.disk > 4096 * config.steps
    monkeypatch.setattr(type(config.compute), "resolve_device", lambda self: SimpleNamespace(type="cuda"))
    monkeypatch.setattr(preflight.torch.cuda, "mem_get_info", lambda device: (10**10, 10**10))
    assert preflight.check_room(found, config, RunFolder(tmp_path), 0).memory < plain.memory - 128 * config.steps


@pytest.mark.skipif(sys.platform == "win32", reason="it stands in for Windows")
def test_workers_wait_without_select_on_windows(monkeypatch):
    import select

    peek = SimpleNamespace(PeekNamedPipe=lambda handle: (len(select.select([handle], [], [], 0)[0]), 0))
    monkeypatch.setitem(sys.modules, "_winapi", peek)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(get_osfhandle=int))
    monkeypatch.setattr(workers, "_WINDOWS", True)
    monkeypatch.setattr(workers, "wait", None)
    read, write = os.pipe()
    process = SimpleNamespace(fileno=lambda: read)
    assert workers.ready([process], 0.01) == []
    os.write(write, b"x")
    assert workers.ready([process], None) == [process]
    os.close(read), os.close(write)


def test_importing_and_making_environments_leaves_the_process_as_it_was():
    script = """
import importlib, logging, os, pkgutil, gymnasium
before = dict(os.environ)
import tasks
for module in pkgutil.walk_packages(tasks.__path__, "tasks."):
    importlib.import_module(module.name)
tasks.envs.registry.resolve("dmc/cheetah").make().reset(seed=0)
import mujoco
from dm_control import _render
assert dict(os.environ) == before
assert logging.getLogger("absl").filters == []
assert _render.Renderer.__module__.startswith("dm_control")
assert hasattr(mujoco, "GLContext")
"""
    variables = {name: value for name, value in os.environ.items() if name != "MUJOCO_GL"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.stderr == ""
