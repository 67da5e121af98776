import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from tasks import episode_files
from tasks.envs import dmc, registry
from tasks.envs.recorder import Recorder
from tasks.errors import UserError
from tasks.rewards import base as rewards
from tasks.rewards import parallel
from tasks.rewards.builtin import EXTRA_REWARDS
from tasks.rewards.relabel import Labeller

TASKS = [f"dmc/{domain}-{task}" for domain, task in dmc.suite.ALL_TASKS if task != "escape"]  # escape needs OpenGL

IN_A_FRESH_PROCESS = """
import json, sys
from pathlib import Path
from tasks.envs import registry
from tasks import episode_files
from tasks.rewards.relabel import Labeller
from tasks.rewards.base import Reward
from tasks.spaces.observations import Spaces

results = {}
for name, (description, files) in json.load(sys.stdin).items():
    episodes = [episode_files.read(Path(file), Spaces.from_description(description))[0] for file in files]
    labels = map(Labeller([Reward("own", "task", "")], registry.resolve(name)), episodes)
    results[name] = [each[:, 0].tolist() for each in labels]
print(json.dumps(results))
"""


def record(name, repeat, actions=12, seed=0, arrange=None):
    with closing(Recorder(registry.resolve(name), 1, 1000)) as recorder:
        return record_with(recorder, repeat, actions, seed, arrange)


def record_with(recorder, repeat, actions, seed, arrange=None):
    recorder._stepper._action_repeat = repeat
    recorder.reset(seed)
    if arrange:
        arrange(recorder.env.physics)
        recorder._trace.begin()
    for action in np.random.default_rng(seed).uniform(-1, 1, (actions, recorder.spaces.action_size)):
        recorder.step(action.astype(np.float32), 0)
    return recorder.so_far()


def move_target(context, kind, to):
    def arrange(physics):
        named = physics.named
        getattr(named.model, f"{kind}_pos")[context] += to(named.data) - getattr(named.data, f"{kind}_xpos")[context]

    return arrange


def set_joints(**values):
    def arrange(physics):
        for name, (position, velocity) in values.items():
            physics.named.data.qpos[name], physics.named.data.qvel[name] = position, velocity

    return arrange


def target_on_tip(physics):
    physics.named.model.site_pos["target"] = physics.named.data.site_xpos["tip"]


def on_target(thing):
    def arrange(physics):
        named = physics.named
        named.model.body_pos[f"target_{thing}"] = named.data.xpos[thing]
        named.model.body_quat[f"target_{thing}"] = named.data.xquat[thing]

    return arrange


# Random actions never earn these rewards in a few steps, so their episodes start at the goal.
AT_THE_GOAL = {
    "acrobot-swingup_sparse": set_joints(shoulder=(0, 0), elbow=(0, 0)),
    "ball_in_cup-catch": set_joints(ball_x=(0, 0), ball_z=(0.35, 0)),
    "cartpole-swingup_sparse": set_joints(hinge_1=(0, 0)),
    "cheetah-run": set_joints(rootx=(0, 5)),
    "finger-spin": set_joints(proximal=(-1.5, 0), hinge=(0, -60)),
    "finger-turn_easy": target_on_tip,
    "finger-turn_hard": target_on_tip,
    "hopper-stand": set_joints(**dict.fromkeys(("rooty", "waist", "hip", "knee", "ankle"), (0, 0))),
    "hopper-hop": set_joints(rootx=(0, 2), **dict.fromkeys(("rooty", "waist", "hip", "knee", "ankle"), (0, 0))),
    "manipulator-insert_ball": on_target("ball"),
    "manipulator-insert_peg": on_target("peg"),
    "pendulum-swingup": set_joints(hinge=(0, 0)),
    "point_mass-easy": set_joints(root_x=(0, 0), root_y=(0, 0)),
    "point_mass-hard": set_joints(root_x=(0, 0), root_y=(0, 0)),
    "reacher-easy": move_target("target", "geom", lambda data: data.geom_xpos["finger"]),
    "reacher-hard": move_target("target", "geom", lambda data: data.geom_xpos["finger"]),
}


def test_every_task_relabels_to_its_live_reward_in_a_fresh_process(tmp_path):
    request, live = {}, {}
    for name in TASKS:
        with closing(Recorder(registry.resolve(name), 1, 1000)) as recorder:
            arrange = AT_THE_GOAL.get(name.removeprefix("dmc/"))
            episodes = [record_with(recorder, repeat, 8, seed=repeat, arrange=arrange) for repeat in (1, 3)]
        files = [tmp_path / f"{len(live)}-{index}.npz" for index in range(2)]
        for file, episode in zip(files, episodes, strict=True):
            file.write_bytes(episode_files.to_bytes([episode]))
        request[name], live[name] = (episodes[0].spaces.describe(), list(map(str, files))), episodes
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS]
    results = json.loads(subprocess.run(command, input=json.dumps(request), stdout=subprocess.PIPE, text=True).stdout)
    assert [name for name in TASKS if not all(episode.rewards.any() for episode in live[name])] == []
    for name in TASKS:
        for episode, relabelled in zip(live[name], results[name], strict=True):
            # Relative, so that rewards of 1e-30 are compared too.
            np.testing.assert_allclose(relabelled, episode.rewards, rtol=1e-7, atol=0, err_msg=name)


@pytest.mark.parametrize(
    "name", ["walker-walk", "cartpole-swingup", "quadruped-walk", "finger-turn_easy", "hopper-hop"]
)
def test_our_steps_are_dm_controls(name):
    domain, task = name.split("-")
    ours, theirs = dmc.SuiteEnv(domain, task), dmc.suite.load(domain, task)
    ours.reset(seed=0)
    theirs.task.random.seed(np.random.default_rng(0).integers(2**32))
    theirs.reset()
    ours.action_space.seed(0)
    for _ in range(60):
        observation, reward, *_ = ours.step(action := ours.action_space.sample())
        step = theirs.step(action)
        assert reward == step.reward
        np.testing.assert_equal(observation, dict(step.observation))


def labels(episode, reward, name):
    with closing(Labeller([rewards.resolve(reward, name)], registry.resolve(name))) as label:
        return label(episode)[:, 0]


def test_contact_forces_are_reproduced():
    episode = record("dmc/hopper-hop", repeat=1, actions=80)
    touch = [observation["touch"].sum() for observation in episode.observations[1:]]
    assert any(touch)
    np.testing.assert_allclose(labels(episode, lambda physics: physics.touch().sum(), "dmc/hopper-hop"), touch)


def test_another_tasks_reward_uses_that_tasks_constants():
    beside = move_target("target", "geom", lambda data: data.geom_xpos["finger"] + [0.04, 0, 0])
    episode = record("dmc/reacher-easy", repeat=1, actions=1, arrange=beside)
    assert [labels(episode, task, "dmc/reacher-easy")[0] for task in ("easy", "hard")] == [1, 0]


def test_a_task_with_other_observations_is_refused():
    with pytest.raises(UserError, match="Explore dmc/finger-turn_easy"):
        labels(record("dmc/finger-spin", 1), "turn_easy", "dmc/finger-spin")


def test_transition_rewards_are_summed_over_repeated_steps():
    episode = record("dmc/cartpole-swingup", repeat=3)
    moved = labels(episode, lambda before, action, after: after["position"][0] - before["position"][0], "dmc/cartpole")
    np.testing.assert_allclose(moved, np.diff([each["position"][0] for each in episode.observations]), atol=1e-12)
    np.testing.assert_allclose(
        labels(episode, lambda _, action, __: action[0], "dmc/cartpole"), 3 * episode.actions[:, 0]
    )


def test_workers_give_the_same_labels_and_unpicklable_rewards_still_work(monkeypatch):
    episode, lock, name = record("dmc/cartpole-swingup", 2), threading.Lock(), "dmc/cartpole"
    expected = labels(episode, lambda physics: physics.cart_position(), name)
    monkeypatch.setattr(parallel, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(parallel, "_JOB", 0)
    for function, processes in (
        (lambda physics: print("noise") or physics.cart_position(), 2),
        (lambda physics: lock and physics.cart_position(), 1),
    ):
        resolved = [rewards.resolve(each, name) for each in (function, lambda physics: os.getpid())]
        found, parts = {}, [[number] for number in range(200)]
        with closing(Labeller(resolved, registry.resolve(name))) as label:
            for number, values in parallel.relabel_parts(label, lambda some: [(n, episode) for n in some], parts, 1):
                found[number] = values
                if len({each[0, 1] for each in found.values()}) < processes:
                    time.sleep(0.3)  # leave work for the worker that is starting
        assert sorted(found) == list(range(200)) and len({each[0, 1] for each in found.values()}) == processes
        np.testing.assert_array_equal([each[:, 0] for each in found.values()], [expected] * 200)


@pytest.mark.parametrize(
    ("domain", "name", "velocity", "expected"),
    [
        ("cheetah", "run_backward", {"rootx": -4}, 0.4),
        ("cheetah", "flip", {"rooty": 2}, 0.4),
        ("cheetah", "flip_backward", {"rooty": 2}, 0),
        ("walker", "flip", {}, 1 / 6),
        ("walker", "flip", {"rooty": 9}, 1),
        ("quadruped", "stand", {}, 1),
    ],
)
def test_extra_rewards_in_the_models_own_pose(domain, name, velocity, expected):
    physics = dmc.SuiteEnv(*dmc.parse(domain)).physics
    with physics.reset_context():
        for joint, value in velocity.items():
            physics.named.data.qvel[joint] = value
    assert EXTRA_REWARDS[domain][name](physics) == pytest.approx(expected)


def test_quadruped_jump_rises_with_height():
    physics = dmc.SuiteEnv("quadruped", "walk").physics
    physics.data.qpos[2] += 0.5 - physics.named.data.subtree_com["torso", "z"]
    physics.forward()
    assert EXTRA_REWARDS["quadruped"]["jump"](physics) == pytest.approx(0.75)
