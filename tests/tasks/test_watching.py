"""A user's MuJoCo environment runs its own code, and its rewards of physics are relabelled to the live values."""

import signal
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from dm_control.suite.wrappers import action_scale
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from gymnasium.spaces import Box
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tasks import episode_files
from tasks.envs import registry
from tasks.envs.recorder import Recorder
from tasks.errors import RunError, UserError
from tasks.physics.libraries import control, engine, mujoco, suite
from tasks.rewards import base as rewards
from tasks.rewards.relabel import Labeller
from worldmodel.exploration.probe import probe

MODEL = """<mujoco><option timestep="0.005" integrator="{integrator}"/><worldbody>
<geom type="plane" size="2 2 .1"/><site name="goal"/><body mocap="true" pos="0 1 1"/>
<body name="cart" pos="0 0 .099"><joint type="slide" axis="1 0 0" damping="1"/><joint type="slide" axis="0 0 1"/>
<geom size=".1"/><site name="skin" size=".11"/>
<body><joint name="swing" axis="0 1 0"/><geom type="capsule" fromto="0 0 0 0 0 .3" size=".02"/></body></body>
</worldbody><actuator><motor joint="swing" ctrlrange="-1 1"/></actuator>
<sensor><touch site="skin"/></sensor></mujoco>"""


def servo(model, data, action, count):
    for _ in range(count):
        data.ctrl[:] = 3 * (action - data.qpos[2]) - 0.1 * data.qvel[2]
        mujoco.mj_step(model, data)


def split_steps(model, data, action, count):
    for _ in range(count):
        mujoco.mj_step1(model, data)
        data.ctrl[:] = action - data.xpos[-1, 0]
        mujoco.mj_step2(model, data)


def plain_steps(model, data, action, count):
    data.ctrl[:] = action
    mujoco.mj_step(model, data, count)


def pushed(model, data, action, count):
    data.xfrc_applied[-1, 0] = 5 * action[0]
    mujoco.mj_step(model, data, count)
    data.xfrc_applied[:] = 0


def move_goal(model, data):
    model.site_pos[0, 0] += 0.05


def move_mocap(model, data):
    data.mocap_pos[0, 0] += 0.05


def tilt_gravity(model, data):
    model.opt.gravity[0] += 0.2
    model.opt.viscosity += 0.01


def wrap_around(model, data):
    data.qpos[0] %= 0.01


def grow(model, data):
    model.geom_size[1, 0] += 0.001


def nothing(model, data):
    pass


@dataclass(frozen=True)
class Design:
    library: str = "gymnasium"
    integrator: str = "Euler"
    sub_steps: int = 2
    stepping: object = plain_steps
    before: object = nothing
    after: object = nothing
    ending: object = nothing
    wrapped: bool = False

    def __call__(self):
        if self.library == "gymnasium":
            return Twice(Plain(self)) if self.wrapped else Plain(self)
        physics = OwnPhysics.from_xml_string(MODEL.format(integrator=self.integrator))
        physics.stepping = self.stepping
        env = control.Environment(physics, Task(self), n_sub_steps=self.sub_steps, legacy_step=self.library == "dm")
        return action_scale.Wrapper(env, -2.0, 2.0) if self.wrapped else env


class Plain(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (6,), np.float64), Box(-1, 1, (1,), np.float64)

    def __init__(self, design):
        self.design, self.model = design, mujoco.MjModel.from_xml_string(MODEL.format(integrator=design.integrator))
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qvel[:] = self.np_random.uniform(-1, 1, 3) * [1, 0, 1]
        self.model.site_pos[0, 2] = self.np_random.uniform()
        return np.r_[self.data.qpos, self.data.qvel], {}

    def step(self, action):
        design = self.design
        design.before(self.model, self.data)
        design.stepping(self.model, self.data, action, design.sub_steps)
        design.after(self.model, self.data)
        design.ending(self.model, self.data)
        return np.r_[self.data.qpos, self.data.qvel], 0.0, False, False, {}


class Twice(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(-action)


class OwnPhysics(engine.Physics):
    def step(self, nstep=1):
        if self.stepping is plain_steps:
            return super().step(nstep)
        return self.stepping(self.model.ptr, self.data.ptr, self.data.ctrl.copy(), nstep)


class Task(suite.base.Task):
    def __init__(self, design):
        super().__init__()
        self.design = design

    def initialize_episode(self, physics):
        physics.data.qvel[:] = self.random.uniform(-1, 1, 3) * [1, 0, 1]
        physics.model.site_pos[0, 2] = self.random.uniform()

    def before_step(self, action, physics):
        super().before_step(action, physics)
        self.design.before(physics.model.ptr, physics.data.ptr)

    def after_step(self, physics):
        self.design.after(physics.model.ptr, physics.data.ptr)
        self.design.ending(physics.model.ptr, physics.data.ptr)

    def get_observation(self, physics):
        return physics.get_state()

    def observation_spec(self, physics):
        return physics.get_state()

    def get_reward(self, physics):
        return 0.0


def everything(physics):
    data, model = physics.data, physics.model
    parts = data.qpos, data.qvel, data.qacc, data.ctrl, data.xpos, data.site_xpos, data.sensordata, data.cfrc_ext
    return sum(part.sum() for part in (*parts, data.mocap_pos, model.site_pos, model.opt.gravity)) + data.time


def contacts(physics):
    return physics.data.ncon + physics.data.contact.pos.sum()


def record(environment, repeat=1, actions=6, seeds=(0,)):
    """As they come back from a file."""
    with closing(Recorder(environment, repeat, repeat * actions)) as recorder:
        episodes = []
        for seed in seeds:
            recorder.reset(seed)
            steps = np.random.default_rng(seed).uniform(-1, 1, (actions, recorder.spaces.action_size))
            episodes.append([recorder.step(action.astype(np.float32)) for action in steps][-1].episode)
    return episode_files.read(episode_files.to_bytes(episodes), recorder.spaces)


def labels(environment, episodes, *functions):
    resolved = [rewards.resolve(function, environment.name) for function in functions]
    with closing(Labeller(resolved, environment)) as label:
        return np.concatenate(list(map(label, episodes)))


def untouched(design, episodes):
    """Each step's observation and two live rewards, with none of our code in between."""
    env, rows = design(), []
    for episode in episodes:
        if design.library == "gymnasium":
            env.reset(seed=episode.seed)
        else:
            env.task.random.seed(np.random.default_rng(episode.seed).integers(2**32))
            env.reset()
        for action in episode.actions[episode.action_of_step]:
            result = env.step(action)
            observation, live = (
                (result[0], env.unwrapped) if design.library == "gymnasium" else (result[3], env.physics)
            )
            rows.append([*observation, everything(live), contacts(live)])
    return np.array(rows)


changes = st.sampled_from([nothing, move_goal, move_mocap, tilt_gravity, wrap_around, grow])
designs = st.builds(
    Design,
    st.sampled_from(["gymnasium", "dm", "dm without legacy_step"]),
    st.sampled_from(["Euler", "RK4", "implicitfast"]),
    st.integers(1, 3),
    st.sampled_from([plain_steps, servo, split_steps, pushed]),
    changes,
    changes,
    st.sampled_from([nothing, mujoco.mj_forward, mujoco.mj_kinematics, mujoco.mj_rnePostConstraint]),
    st.booleans(),
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(design=designs, repeat=st.integers(1, 4))
@example(design=Design("dm", before=move_goal, after=wrap_around), repeat=2)
@example(design=Design(stepping=servo, integrator="RK4"), repeat=1)
def test_episodes_are_the_untouched_environments_and_rewards_are_the_live_ones(design, repeat):
    environment = registry.resolve(design)
    episodes = record(environment, repeat, actions=4, seeds=(0, 1))
    live = untouched(design, episodes)
    np.testing.assert_array_equal(np.concatenate([each.step_observations[1:] for each in episodes]), live[:, :-2])
    expected = live[:, -2:].reshape(-1, repeat, 2).sum(1)
    np.testing.assert_allclose(labels(environment, episodes, everything)[:, 0], expected[:, 0], rtol=1e-12)
    try:
        np.testing.assert_allclose(labels(environment, episodes, contacts)[:, 0], expected[:, 1], rtol=1e-8)
    except UserError:
        # Contacts are lost only to a change made after MuJoCo found them, or to mj_step2 ignoring the integrator.
        moved = {design.before, design.after} & {wrap_around, grow, tilt_gravity}
        assert moved or (design.stepping is split_steps and design.integrator == "RK4")


def test_contacts_that_cannot_be_restored_refuse_only_the_rewards_that_read_them():
    environment = registry.resolve(Design(after=grow))
    episodes = record(environment)
    assert labels(environment, episodes, everything, lambda physics: physics.named.data.xpos["cart", "x"]).all()
    with pytest.raises(UserError, match=r"physics.data.ncon cannot be restored"):
        labels(environment, episodes, contacts)


@pytest.mark.parametrize("name", ["Hopper-v5", "InvertedPendulum-v5"])
def test_ordinary_environments_need_no_patches(name):
    assert list(record(registry.resolve(name), actions=2)[0].patches) == ["checksum"]


def test_a_mujoco_envs_own_simulation_step_runs():
    class Reversed(InvertedPendulumEnv):
        def _step_mujoco_simulation(self, ctrl, n_frames):
            super()._step_mujoco_simulation(-ctrl, n_frames)

    environment = registry.resolve(Reversed)
    episodes = record(environment, actions=2)
    np.testing.assert_array_equal(
        labels(environment, episodes, lambda physics: physics.data.ctrl[0]), -episodes[0].actions
    )


def test_a_wrapped_suite_task_is_the_task():
    environment = registry.resolve(lambda: action_scale.Wrapper(suite.load("cartpole", "swingup"), -1.0, 1.0))
    (episode,), (own,) = record(environment, 2), record(registry.resolve("dmc/cartpole"), 2)
    np.testing.assert_array_equal(episode.snapshots, own.snapshots)
    found = labels(
        environment, [episode], lambda physics: physics.cart_position(), lambda _, __, new: new["position"][0]
    )
    np.testing.assert_array_equal(found[:, 0], found[:, 1])
    assert probe(environment).action_repeat == 4


def test_each_reward_sees_clean_input():
    def vandal(physics):
        physics.data.qpos[:], physics.model.site_pos[:], physics.model.opt.timestep = 7, 7, 0.1
        return 0

    def scribbler(observation, action, after):
        observation[:], action[:], after[:] = 7, 7, 7
        return 0

    def seen(observation, action, after):
        return observation[0] + action[0] + after[0]

    environment = registry.resolve(Design(before=move_goal))
    episodes = record(environment, repeat=2)
    clean = labels(environment, episodes, everything, seen)
    np.testing.assert_array_equal(labels(environment, episodes, vandal, scribbler, everything, seen)[:, 2:], clean)


def test_a_value_kept_on_physics_is_refused():
    class Counting(Task):
        def after_step(self, physics):
            physics.count = physics.count + 1

    def make():
        env = Design("dm")()
        env._task, env.physics.count, env.physics.fixed = Counting(Design()), 0, 3
        return env

    environment = registry.resolve(make)
    episodes = record(environment)
    assert labels(environment, episodes, lambda physics: physics.fixed)[0, 0] == 3
    with pytest.raises(UserError, match=r"physics.count cannot be restored"):
        labels(environment, episodes, lambda physics: physics.count)


def test_a_model_that_each_instance_draws_anew_is_stored_with_its_episodes():
    masses = iter(range(1, 99))

    def make():
        env = Design()()
        env.model.body_mass[-1] = next(masses)
        return env

    unprobed = registry.resolve(make)
    with pytest.raises(UserError, match="not the one that this episode ran in"):
        labels(unprobed, record(unprobed), everything)
    environment = probe(unprobed).environment
    episodes, mass = record(environment), next(masses) - 1
    assert labels(environment, episodes, lambda physics: physics.model.body_mass[-1])[0, 0] == mass


def test_a_model_compiled_again_within_a_step_is_followed():
    class Rebuilt(Plain):
        def step(self, action):
            old = self.data
            self.__init__(self.design)
            self.model.site_pos[0, 0], self.data.time, self.data.qpos[:] = old.time, old.time, old.qpos
            observation, _, *rest = super().step(action)
            return observation, everything(self), *rest

    environment = registry.resolve(partial(Rebuilt, Design()))
    episodes = record(environment)
    np.testing.assert_array_equal(labels(environment, episodes, everything)[:, 0], episodes[0].rewards)


def test_the_users_own_callback_runs_only_in_their_steps():
    calls = []

    def controller(model, data):
        calls.append(data.time)
        data.ctrl[:] = np.sin(9 * data.time)

    def controlled(model, data, action, count):
        mujoco.set_mjcb_control(controller)
        mujoco.mj_step(model, data, count)

    environment = registry.resolve(Design(stepping=controlled))
    try:
        (episode,) = record(environment)
        assert mujoco.get_mjcb_control() is controller
    finally:
        mujoco.set_mjcb_control(None)
    assert len(calls) == 12
    assert mujoco.get_mjcb_passive() is None
    np.testing.assert_allclose(
        labels(environment, [episode], lambda physics: physics.data.ctrl[0])[:, 0], np.sin(9 * np.array(calls[1::2]))
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interruption_during_the_physics_is_not_lost():
    def interrupted(model, data, action, count):
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        mujoco.mj_step(model, data, 5000)

    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            record(registry.resolve(Design(stepping=interrupted)), actions=1)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_simulation_that_diverges_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log
    with pytest.raises(RunError, match="became unstable"):
        record(registry.resolve(Design(before=lambda model, data: data.qvel.fill(1e20))))


def test_a_cut_episode_keeps_its_patches_and_a_resumed_one_goes_on():
    class Restorable(Plain):
        def snapshot(self):
            return np.r_[self.data.time, self.data.qpos, self.data.qvel]

        def restore(self, snapshot):
            self.data.time, self.data.qpos[:], self.data.qvel[:] = snapshot[0], snapshot[1:4], snapshot[4:]
            return snapshot[1:]

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, everything(self), *rest

    environment, action = (
        registry.resolve(partial(Restorable, Design(before=tilt_gravity, after=move_goal))),
        np.ones(1),
    )
    first, second = Recorder(environment, 1, 4), Recorder(environment, 1, 4)
    first.reset(0)
    first.step(action), first.step(action)
    second.resume(first.so_far(), first.snapshot())
    episode = [second.step(action) for _ in range(2)][-1].episode
    for part in (episode, episode.until(3), episode.until(1)):
        np.testing.assert_array_equal(labels(environment, [part], everything)[:, 0], part.rewards)


def test_an_episode_with_no_stored_states_is_refused():
    environment = registry.resolve(Design())
    (episode,) = record(environment)
    with pytest.raises(UserError, match="stored no simulator states"):
        labels(environment, [replace(episode, patches={}, snapshots=0 * episode.snapshots)], everything)


@pytest.mark.parametrize(("discount", "terminated"), [(0.0, True), (1.0, False)])
def test_only_a_discount_of_zero_terminates(discount, terminated):
    def make():
        env = Design("dm")()
        env.task.get_termination = lambda physics: discount
        return env

    recorder = Recorder(registry.resolve(make), 1, 10)
    recorder.reset(0)
    assert recorder.step(np.zeros(1)).episode.terminated == terminated
