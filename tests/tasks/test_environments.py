"""The environments that users bring."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple, flatten
from hypothesis import example, given, settings
from hypothesis import strategies as st

import worldmodel as wm
from tasks.envs import dmc
from tasks.envs.registry import resolve
from tasks.envs.wrappers import ObservationConfig
from tasks.spaces.actions import Actions
from tasks.spaces.observations import Spaces
from tests.environments import Anything, Slider, Stepper, near
from worldmodel.exploration.probe import probe

BRIEFLY = {"preset": "tiny", "steps": 120, "collect.prefill": 40, "adapt.updates": 2, "adapt.reward_updates": 4}
shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
discrete = st.one_of(
    st.builds(lambda n, start: Discrete(n, start=start), st.integers(1, 15), st.integers(-2, 2)),
    st.builds(
        lambda sizes: MultiDiscrete(sizes, start=[-1] * len(sizes)), st.lists(st.integers(1, 4), min_size=1, max_size=3)
    ),
    st.builds(MultiBinary, st.integers(1, 3) | st.just([2, 2])),
)
bounded = st.builds(
    Box, st.integers(-9, 0), st.integers(1, 800), shapes, st.sampled_from([np.float32, np.float64, np.int64])
)
images = st.sampled_from([(9, 8), (8, 12, 3), (3, 10, 8), (2, 8, 8, 3)]).map(lambda shape: Box(0, 255, shape, np.uint8))


def nested(leaves):
    def containers(inner):
        items = st.lists(inner, min_size=1, max_size=3)
        return items.map(Tuple) | items.map(lambda spaces: Dict(list(zip("zay", spaces, strict=False))))

    return st.recursive(leaves, containers, max_leaves=4)


@settings(max_examples=7, derandomize=True, deadline=None, database=None)
@given(
    observations=nested(discrete | bounded | images | shapes.map(partial(Box, -np.inf, np.inf))),
    actions=nested(discrete | bounded),
)
@example(observations=Box(0, 1, (5, 5, 5)), actions=Discrete(15))
@example(observations=Discrete(4), actions=Discrete(3, start=-1))
@example(observations=Box(0, 1, ()), actions=MultiDiscrete([2, 3]))
@example(observations=Box(0, 255, (84, 84), np.uint8), actions=MultiBinary(3))
@example(
    observations=Dict(a=Box(0, 1), eye=Box(0, 255, (48, 64, 3), np.uint8), z=Tuple([Discrete(2)])),
    actions=Dict(grip=Discrete(2), move=Box(np.float32([0, -5]), np.float32([800, 5]))),
)
def test_any_spaces_from_exploring_to_acting(observations, actions, tmp_path_factory):
    make = partial(Anything, observations, actions)
    run = wm.explore(make, out=tmp_path_factory.mktemp("run"), **BRIEFLY)
    episode, env = next(run.episodes()), make()
    live = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
    for stored, real in zip(episode.observations, live, strict=True):
        np.testing.assert_array_equal(flatten(observations, stored), flatten(observations, real))

    policy = run.adapt(lambda before, action, after: float(flatten(actions, action)[0]))
    action, state = policy.act(live[0])
    assert actions.contains(action)
    assert actions.contains(run.policy(planner="mpc").act(live[1])[0])

    program = torch.export.load(policy.export()).module()
    seen = torch.tensor(flatten(observations, live[0])).float()[None]
    exported = program(seen, torch.zeros(1, state.latent.shape[1] + state.action.shape[1] + 1))[0][0]
    np.testing.assert_allclose(exported, values_of(action), rtol=1e-4, atol=1e-3)


def values_of(action):
    parts = action.values() if isinstance(action, dict) else action if isinstance(action, tuple) else None
    return np.concatenate([values_of(part) for part in parts]) if parts else np.ravel(action)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(space=nested(discrete | bounded))
def test_every_action_has_a_flat_form_and_spaces_survive_the_run_folder(space):
    space.seed(0)
    actions, action, spaces = Actions(space), space.sample(), Spaces(space, space)
    np.testing.assert_allclose(values_of(actions.to_environment(actions.to_unit(action))), values_of(action), atol=1e-3)
    assert Spaces.from_description(spaces.describe()).action == space


@pytest.mark.parametrize(
    ("space", "image"),
    [
        (Box(0, 1, (5, 5, 5)), None),
        (Box(0, 255, (7, 7, 3), np.uint8), None),
        (Box(0, 10, (32, 32), np.uint8), None),
        (Box(0, 255, (84, 84), np.uint8), (1, 84, 84)),
        (Box(0, 255, (48, 64, 3), np.uint8), (3, 48, 64)),
        (Box(0, 255, (4, 48, 64), np.uint8), (4, 48, 64)),
    ],
)
def test_what_is_taken_for_an_image(space, image):
    found = Spaces(space, Discrete(2)).images
    assert [(each.channels, each.height, each.width) for each in found] == ([image] if image else [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": Box(-np.inf, np.inf)}, r"Box\(-inf, inf.*TransformAction"),
        ({"observation_space": Dict(words=Sequence(Discrete(2)))}, r"at \['words'\] has no fixed size"),
        ({"observation_space": Box(0, 1, (64, 64, 3))}, "12,288 values.*uint8"),
        ({"observation_space": Box(0, 1, (2,))}, "has 1 values"),
        ({"reset": lambda self, seed: np.zeros(1)}, r"must return \(observation, info\)"),
        ({"reset": lambda self: 0}, "raised TypeError"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(wm.UserError, match=message):
        wm.explore(type("Odd", (Slider,), changes), out=tmp_path / "run", preset="tiny")
    assert not (tmp_path / "run").exists()


def test_discrete_actions_and_termination_are_learned(tmp_path, capfd):
    settings = {"collect": {"envs": 8, "actions_per_update": 8}, "adapt": {"updates": 200, "reward_updates": 150}}
    run = wm.explore(Stepper, out=tmp_path / "run", preset="tiny", steps=3000, **settings)
    assert "Discrete(3, start=-1), each held for 1 step" in capfd.readouterr().err

    def hurry(observation, action, next_observation):
        return -1.0

    policies = {"closeness": run.adapt(near(-1)), "hurry": run.adapt(hurry, ending="goal")}
    assert policies["closeness"].evaluate().mean > -6 > -12 > policies["closeness"].random_baseline().mean
    assert policies["hurry"].evaluate().mean > -8 > -14 > policies["hurry"].random_baseline().mean
    assert run.adapt(near(-1), planner="mpc", adapt={"updates": 0}).evaluate(4).mean > -7


@pytest.mark.parametrize("length", [5, None])
def test_very_short_and_endless_episodes_are_learned_from(length, tmp_path):
    class Timeless(Slider):
        def step(self, action):
            return *super().step(action)[:3], self.steps == length, {}

    settings = {"steps": 1600, "explorer": "random", "collect.actions_per_update": 8}
    run = wm.explore(Timeless, out=tmp_path / "run", preset="tiny", **settings)
    episode, model = next(run.episodes()), run.model
    assert len(episode) == (length or 800)
    left, right = (model.decode(model.imagine(model.encode(episode)[2], [[push]] * 2))[-1] for push in (-1, 1))
    assert 0.4 < right - left < 1.2


def test_keyword_arguments_are_kept_and_a_change_is_refused(tmp_path):
    run = wm.explore("Pendulum-v1", out=tmp_path / "run", env_kwargs='{"max_episode_steps": 7}', **BRIEFLY)
    assert len(next(run.episodes())) == 7
    assert wm.load(run.path).adapt(lambda before, action, after: 1).evaluate(1).returns == [7]
    with pytest.raises(wm.UserError, match="env_kwargs differs in g"):
        wm.explore("Pendulum-v1", out=run.path, env_kwargs={"g": 1})


def test_gymnasiums_mujoco_steps_as_its_own_and_is_relabelled_from_its_state(tmp_path):
    def reach(physics):
        return physics.named.data.xpos["foot", "x"] + physics.data.cfrc_ext.sum()

    run = wm.explore("Hopper-v5", out=tmp_path / "run", **BRIEFLY)
    episode, env, live = next(run.episodes()), gymnasium.make("Hopper-v5"), []
    env.reset(seed=episode.seed)
    for action, stored in zip(episode.actions, episode.observations[1:], strict=True):
        np.testing.assert_array_equal(env.step(action)[0], stored)
        live.append(env.unwrapped.data.body("foot").xpos[0] + env.unwrapped.data.cfrc_ext.sum())
    np.testing.assert_allclose(run.relabel(reach)[0], live, rtol=1e-9)


def test_ones_own_dm_control_task(tmp_path):
    def own(seconds):
        return dmc.suite.load("pendulum", "swingup", {"time_limit": seconds})

    run = wm.explore(own, out=tmp_path / "run", env_kwargs={"seconds": 0.4}, **BRIEFLY)
    episode = next(run.episodes())
    assert (episode.steps, len(episode)) == (20, 10)
    seen = run.relabel(lambda before, action, after: after["orientation"][0])
    np.testing.assert_allclose(run.relabel(lambda physics: physics.pole_vertical())[0], seen[0])
    with pytest.raises(wm.UserError, match="--env"):
        wm.load(run.path).relabel(lambda physics: 0)


ARM = """<mujoco><option timestep="{timestep}"/><worldbody><body name="arm"><joint name="hinge" axis="0 1 0"/>
<geom type="capsule" fromto="0 0 0 0 0 -.5" size=".03"/></body></worldbody>
<actuator><motor joint="hinge" gear="{gear}" {limit}/></actuator></mujoco>"""


def test_ones_own_mujoco_model(tmp_path):
    file = tmp_path / "arm.xml"
    file.write_text(ARM.format(timestep=0.005, gear=1, limit='ctrlrange="-2 2"'))
    run = wm.explore(str(file), out=tmp_path / "run", **BRIEFLY)
    assert 1 < abs(next(run.episodes()).actions).max() <= 2
    assert run.adapt(lambda physics: physics.named.data.qpos["hinge"].item()).evaluate(1).label == "zero-shot"

    file.write_text(ARM.format(timestep=0.005, gear=1, limit=""))
    with pytest.raises(wm.UserError, match="ctrlrange"):
        wm.explore(str(file), out=tmp_path / "other", **BRIEFLY)
    file.write_text(ARM.format(timestep=0.02, gear=1e14, limit='ctrlrange="-2 2"'))
    with pytest.raises(wm.RunError, match="simulation became unstable"):
        wm.explore(str(file), out=tmp_path / "other", **BRIEFLY)


@pytest.mark.parametrize(
    ("name", "angles"),
    [("dmc/hopper", [1]), ("dmc/reacher", [0]), ("dmc/walker", []), ("HalfCheetah-v5", [1]), ("Pendulum-v1", [])],
)
def test_hinges_that_can_wind_on_are_found_among_the_observed_values(name, angles):
    assert probe(resolve(name, {}, ObservationConfig())).spaces.angles == angles


def test_a_run_with_angles_adapts_and_decodes_to_the_environments_own_values(tmp_path):
    run = wm.load(wm.explore("dmc/hopper", out=tmp_path / "run", **BRIEFLY).path)
    episode = next(run.episodes())
    assert run.model.normaliser.mean.shape == (17,)
    assert run.model.decode(run.model.encode(episode)).shape == episode.flat_observations.shape
    assert run.adapt("stand").act(episode.observations[0])[0].shape == (4,)
