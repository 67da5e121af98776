"""A reward is known by its values."""

import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

import worldmodel as wm
from tasks.rewards.source import source_of
from tests.environments import Slider

pytestmark = pytest.mark.usefixtures("untracked")
QUICK = {"adapt": {"updates": 1, "reward_updates": 1}}
GOAL, TOKEN = np.array([1.5, 2]), "hunter2"


@pytest.fixture(scope="module")
def run(tmp_path_factory, one_store):
    return wm.explore(Slider, out=tmp_path_factory.mktemp("runs") / "run", preset="tiny", steps=200)


def go(side):
    return lambda observation, action, after: after[0] if side == "right" else -after[0]


@dataclass
class Reach:
    goal: float

    def __call__(self, observation, action, after):
        return -abs(after[0] - self.goal)


def scaled(observation, action, after, factors):
    return sum(float(factor) * after[0] for factor in factors[-1:])


@pytest.mark.parametrize(
    "make",
    [
        lambda which: go(("left", "right")[which]),
        Reach,
        lambda which: partial(scaled, factors=np.full(500, 1.0 + which)),
        lambda which: partial(scaled, factors=torch.tensor([3 + 1e-3 * which])),
    ],
)
def test_rewards_that_share_their_text_each_get_their_own_policy(run, make):
    first = run.adapt(make(0), **QUICK)
    with pytest.raises(wm.UserError, match="Adapt to it first"):
        run.policy(make(1))
    second = run.adapt(make(1), **QUICK)
    assert [run.policy(make(which)).path for which in (0, 1)] == [first.path, second.path]


def test_a_change_between_adapting_and_evaluating_is_refused(run):
    reward = Reach(0.25)
    policy = run.adapt(reward, **QUICK)
    policy.evaluate(1)
    reward.goal = 0.26
    with pytest.raises(wm.UserError, match="other values"):
        policy.evaluate(1)
    assert len(run.info()["adaptations"][-1]["evaluations"]) == 1


def test_a_rare_rewards_change_is_seen_although_few_episodes_are_read(run, monkeypatch):
    monkeypatch.setattr("worldmodel.adaptation.identity._STEPS", 1)
    top = max(episode.observations.max() for episode in run.episodes())

    def peak(height):
        return lambda observation, action, after: height * (after[0] == top)

    run.adapt(peak(1), **QUICK)
    with pytest.raises(wm.UserError, match="Adapt to it first"):
        run.policy(peak(2))


def test_a_policy_is_still_found_after_the_run_was_extended_and_says_its_steps(run, tmp_path):
    run.adapt(Reach(-1), **QUICK)
    longer = wm.explore(Slider, out=shutil.copytree(run.path, tmp_path / "run"), steps=300)
    assert "from 200 steps" in str(longer.policy(Reach(-1)).evaluate(1))


def distance(position):
    return abs(position - GOAL).sum()


def reach(physics):
    return TOKEN and -distance(physics.position())


def test_the_logged_source_has_its_numbers_and_helpers_but_no_strings():
    source = source_of(reach)
    assert all(part in source for part in ("GOAL = [1.5, 2.0]", "def distance", "def reach"))
    assert TOKEN not in source


def test_a_policy_is_evaluated_on_a_heavier_robot_and_the_result_is_kept_apart(tmp_path):
    for name, mass in (("light", 1), ("heavy", 9)):
        (tmp_path / f"{name}.xml").write_text(
            f"""<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="{mass}"/>
            </body></worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
        )

    def momentum(physics):
        return physics.data.qvel[0] * physics.model.body_mass[1]

    run = wm.explore(
        str(tmp_path / "light.xml"), out=tmp_path / "run", preset="tiny", steps=200, env_kwargs={"episode_steps": 50}
    )
    assert run.adapt(momentum, **QUICK).evaluate(1).env is None
    assert wm.load(run.path, env=str(tmp_path / "heavy.xml")).policy(momentum).evaluate(1).env == "heavy.xml"
