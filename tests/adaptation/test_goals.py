"""One policy for a family of goals, a constraint, and a policy that comes to rest."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import worldmodel as wm
from tasks.rewards.base import own_function
from tests.environments import Slider, near
from worldmodel.adaptation import task_policy
from worldmodel.cli import main

pytestmark = pytest.mark.usefixtures("untracked")
LINE, QUICK = Box(-1, 1, (1,)), {"adapt": {"updates": 2, "reward_updates": 8}}


def reach(observation, action, next_observation, goal):
    return -abs(next_observation[0] - goal[0])


def final_position(policy, *goals):
    env, state = Slider(), None
    observation, _ = env.reset(seed=0)
    for goal in goals:
        for _ in range(15):
            action, state = policy.act(observation, state, goal=goal)
            observation = env.step(action)[0]
    return observation[0]


@pytest.fixture(scope="module")
def reacher(slider):
    return slider.adapt(reach, goals=LINE, adapt={"updates": 300})


def test_one_policy_reaches_any_goal_and_follows_one_that_changes(reacher):
    assert final_position(reacher, [0.8]) == pytest.approx(0.8, abs=0.2)
    assert final_position(reacher, [0.8], [-0.6]) == pytest.approx(-0.6, abs=0.2)


@pytest.mark.parametrize(
    ("goals", "options"),
    [(lambda observation: observation, {"adapt": {"values": "real"}}), (np.array([[-0.8], [0.8]]), {"planner": "mpc"})],
)
def test_goals_may_be_what_was_achieved_or_an_array_and_either_learner_and_mpc_take_them(slider, goals, options):
    policy = slider.adapt(reach, goals=goals, **options)
    assert [final_position(policy, [each]) for each in (-0.8, 0.8)] == pytest.approx([-0.8, 0.8], abs=0.35)


def test_evaluation_draws_goals_or_takes_them_and_judges_the_last_step(reacher):
    def arrived(observation, action, next_observation, goal):
        return abs(next_observation[0] - goal[0]) < 0.3

    drawn = reacher.evaluate(6, success=arrived, measures={"gap": reach})
    assert len({goal for (goal,) in drawn.goals}) == 6
    assert drawn.goals == reacher.random_baseline(6).goals
    for episode, (goal,), gap, total in zip(
        drawn.trajectories, drawn.goals, drawn.measures["gap"], drawn.returns, strict=True
    ):
        assert gap == pytest.approx(-abs(float(episode.observations[-1, 0]) - goal))
        assert total == pytest.approx(-abs(episode.observations[1:, 0].astype(float) - goal).sum())
    mixed = reacher.evaluate(4, goal=[[0.5], [0.5], [0.5], [9]], success=arrived)
    assert (mixed.successes, mixed.success_rate) == ([True, True, True, False], 0.75)
    assert mixed.success_ci95 == pytest.approx((0.3006, 0.9544), abs=1e-4)  # Wilson's, for 3 of 4
    assert "success 75% (30% to 95%)" in str(mixed)
    with np.load(reacher.path / mixed.trajectories_file) as file:
        assert file["episode"].tolist() == sorted([0, 1, 2, 3] * 20)
        assert file["action"][:20] == pytest.approx(mixed.trajectories[0].actions)
        assert file["reward"][:20].sum() == pytest.approx(mixed.returns[0])


def test_a_stored_goal_policy_is_found_by_its_reward_and_a_changed_one_is_not(slider, reacher):
    assert slider.policy(reach).evaluate(2, goal=[0.5]).goals == [[0.5], [0.5]]

    def other(observation, action, next_observation, goal):
        return -abs(next_observation[0] + goal[0])

    with pytest.raises(wm.UserError, match="No policy fits"):
        slider.policy({"reach": other})


def test_mistakes_with_goals_are_named(slider, reacher):
    for message, call in {
        "takes a goal, 'goal', and there is none": lambda: slider.adapt(reach),
        "takes none": lambda: slider.adapt(near(1), goals=LINE),
        "finite bounds": lambda: slider.adapt(reach, goals=Box(0, np.inf, (1,))),
        r"shape \(2,\). It must be \[N, G\]": lambda: slider.adapt(reach, goals=[1, 2]),
        "goals function, given an observation, raised IndexError": lambda: slider.adapt(reach, goals=lambda o: o[3]),
        "shots cannot go with goals": lambda: slider.adapt(reach, goals=LINE, shots=2),
        "must both have goals": lambda: slider.adapt(near(1), start_from=reacher),
        "give `act` one": lambda: reacher.act(np.float32([0])),
        "takes 1 values": lambda: reacher.act(np.float32([0]), goal=[1, 2]),
        "finite numbers, not nan": lambda: reacher.evaluate(goal=[np.nan]),
        "takes no goal": lambda: slider.adapt(near(1), **QUICK).evaluate(goal=[1]),
        "The success 'lambda' raised": lambda: reacher.evaluate(1, success=lambda o, a, n: 1 / 0),
    }.items():
        with pytest.raises(wm.UserError, match=message):
            call()


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (lambda physics, goal: 0, ("physics", "goal", True)),
        (lambda physics, target: 0, ("physics", "target", True)),
        (lambda physics, goal, scale=2: 0, ("physics", "goal", True)),
        (lambda a, b, c, target: 0, ("transition", "target", True)),
        (lambda a, b, c, goal=1: 0, ("transition", "goal", False)),
        (lambda a, b, c, scale=1: 0, ("transition", None, False)),
        (partial(reach, goal=1), ("transition", None, False)),
        (lambda a, b, goal: 0, ("transition", None, False)),
    ],
)
def test_a_functions_form_is_read_from_its_signature(function, form):
    reward = own_function(function, "reward")
    assert (reward.reads, reward.goal, reward.needs_goal) == form


class Target(Slider):
    """A goal environment, in Gymnasium-Robotics' form."""

    observation_space = Dict(dict.fromkeys(["observation", "achieved_goal", "desired_goal"], Box(-2, 2, (1,))))

    def reset(self, *, seed=None, options=None):
        position, _ = super().reset(seed=seed)
        self.goal = np.float32([self.np_random.choice([-1, 1])])
        return self.show(position), {}

    def step(self, action):
        position, _, *rest = super().step(action)
        return self.show(position), self.compute_reward(position, self.goal, {}), *rest

    def show(self, position):
        return {"observation": position, "achieved_goal": position, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return float(abs(achieved - desired)[0] < 0.3)


def test_a_goal_environment_works_as_it_is_and_its_goal_is_hidden_from_the_model(tmp_path):
    settings = {"collect": {"envs": 8, "actions_per_update": 10}, "adapt": {"updates": 250, "reward_updates": 200}}
    run = wm.explore(Target, out=tmp_path / "run", preset="tiny", steps=3000, explorer="random", **settings)
    assert torch.equal(*run.model.embed(torch.tensor([[0.1, -1, 0.1], [0.1, 1, 0.1]])))
    policy = run.adapt("env")
    result = policy.evaluate(8)
    assert min(result.returns) >= 10
    assert result.returns == [each.rewards.sum() for each in result.trajectories]
    assert policy.evaluate(2, goal=[0.0]).mean >= 15
    seen = {"observation": [0], "achieved_goal": [0], "desired_goal": [-1]}
    assert policy.act(seen)[0] < 0 < policy.act(seen, goal=[1])[0]

    def closer(observation, action, next_observation):
        return -abs(next_observation["achieved_goal"] - next_observation["desired_goal"])

    policies = run.adapt({"closer": closer, "right": lambda _, __, seen: seen["observation"]}, **QUICK)
    assert [bool(each.evaluate(1).goals and each._goals) for each in policies.values()] == [True, False]
    fixed = run.adapt(lambda _, __, seen, goal=7: seen["observation"] - goal, **QUICK)
    assert fixed.evaluate(1).mean < -100  # its own default stands, and no goal of the environment replaces it
    assert run.imagined_env().reset(seed=0)[0]["desired_goal"] in (-1, 1)


def test_a_goal_reward_that_compute_reward_does_not_give_is_refused(tmp_path):
    def shifted():
        return gymnasium.wrappers.TransformReward(Target(), lambda reward: reward - 1)

    run = wm.explore(shifted, out=tmp_path / "run", preset="tiny", steps=200, explorer="random")
    with pytest.raises(wm.UserError, match="does not give the rewards that it paid"):
        run.adapt("env")


@pytest.mark.parametrize("values", ["imagined", "real"])
def test_a_policy_stops_short_of_what_it_must_avoid_with_no_penalty_to_tune(slider, values):
    def beyond(observation, action, next_observation):
        return next_observation[0] > 0.9

    result = slider.adapt(
        lambda _, __, x: 1000 * x[0], avoid=beyond, adapt={"values": values, "updates": 300}
    ).evaluate(8)
    assert result.violation_rate == 0
    assert min(each.observations[-1, 0] for each in result.trajectories) > 0.3


def test_a_violation_counts_at_any_step_and_a_constraint_that_was_never_met_is_named(slider, reacher):
    result = reacher.evaluate(2, goal=[[1], [-1]], avoid=lambda _, __, x: 0.3 < x[0] < 0.6)
    assert (result.violations, result.violation_rate) == ([True, False], 0.5)
    assert "never broke" in slider.adapt(near(1), avoid=lambda _, __, x: x[0] > 9, **QUICK).forecast.warning


def test_a_policy_rests_only_for_a_reward_that_can_be_had_at_rest(slider, monkeypatch):
    levels, find = [], task_policy.resting_level
    monkeypatch.setattr(task_policy, "resting_level", lambda *given: levels.append(find(*given)) or levels[-1])
    slider.adapt([near(0.5), lambda before, _, after: after[0] - before[0]], adapt={"updates": 1})
    assert levels[0].isfinite().tolist() == [True, False]


def test_smooth_slows_the_change_of_action(slider):
    def change(smooth):
        episodes = slider.adapt(near(0.7), smooth=smooth, adapt={"actor": {"rest": 0}}).evaluate(4).trajectories
        return np.mean([np.square(np.diff(each.actions, axis=0)).sum() for each in episodes])

    assert change(3) < change(0) / 2


def test_the_command_takes_goals_criteria_names_and_another_robot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def spin(observation, action, seen, goal): return -abs(seen[2] - goal[0])\n"
        "def fast(observation, action, seen): return abs(seen[2]) > 0.01\n"
    )
    run = wm.explore("Pendulum-v1", out="run", preset="tiny", steps=600)

    def command(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    judging = ["--episodes", "2", "--goal", "-0.5", "--success", "own.py:fast", "--measure", "gap=own.py:spin"]
    goals = ["--goals", '{"low": [-1], "high": [1]}', "--avoid", "own.py:fast", "--adapt.updates", "2"]
    first = command("adapt", "run", "--reward", "turn=own.py:spin", *goals, *judging)["rewards"]["turn"]
    assert first["goals"] == [[-0.5]] * 2
    assert (len(first["measures"]["gap"]), first["violation_rate"], first["env"]) == (2, 1, None)
    moon = command("evaluate", "run", "--reward", "own.py:spin", "--env-kwargs", '{"g": 1.6}', *judging)["rewards"][
        "turn"
    ]
    assert moon["env"] == "Pendulum-v1, g=1.6"
    assert moon["returns"] != first["returns"]
    assert [len(run.info()["adaptations"][0][name]) for name in ("evaluations", "other_envs")] == [1, 1]

    assert main(["adapt", "run", "--reward", "own.py:spin", *goals, "--goal", "1", "2"]) == 2
    run.adapt({"turn": "env"}, **QUICK)
    assert run.policy("turn").evaluate(1).reward == "turn"
    assert main(["remove", "run", "turn"]) == 2
    assert "001-turn, 002-turn" in capsys.readouterr().err
    command("remove", "run", "001-turn")
    run.policy("turn").act(np.float32([1, 0, 0]))
    run.policy("turn").remove()
    assert not list(run.path.glob("adaptations/*turn")) + list(run.path.glob("adaptations/shared-*"))
