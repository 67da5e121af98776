"""The policy does what the reward meant, or the reward is refused."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import worldmodel as wm
from tests.environments import Slider

pytestmark = pytest.mark.usefixtures("untracked")
QUICK = {"adapt": {"updates": 1, "reward_updates": 8}}


class Cliff(Slider):
    """The episode ends past 0.5."""

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, -1.0, self.x > 0.5, truncated, info


def test_ones_own_reward_cannot_gain_by_ending_the_episode_unless_it_means_to(tmp_path):
    settings = {"collect": {"envs": 8, "actions_per_update": 8}, "adapt": {"updates": 150, "reward_updates": 150}}
    run = wm.explore(Cliff, out=tmp_path / "run", preset="tiny", steps=2400, explorer="random", **settings)

    def costly(observation, action, next_observation):
        return -5 - abs(next_observation[0])

    policies = run.adapt([costly, "env"])
    stays = policies["costly"].evaluate(4)
    assert (stays.terminated, stays.lengths) == (0, [20] * 4)
    assert policies["env"].evaluate(4).terminated == 1
    assert run.adapt(costly, ending="goal").evaluate(4).terminated == 1
    with pytest.raises(wm.UserError, match="Valid: failure, goal"):
        run.adapt(costly, ending="soon")


@pytest.fixture(scope="module")
def walker(tmp_path_factory, one_store):
    return wm.explore("dmc/walker", out=tmp_path_factory.mktemp("runs") / "walker", preset="tiny", explorer="random")


def test_a_reward_that_the_agent_cannot_observe_is_refused(walker):
    with pytest.raises(wm.UserError, match="does not follow from what the agent observes"):
        walker.adapt(lambda physics: physics.named.data.xpos["torso", "x"], **QUICK)
    assert not walker.info()["adaptations"]
    assert not list(walker.path.glob("adaptations/unfinished*"))


def test_a_rare_reward_and_a_barely_trained_head_are_not_mistaken_for_that(walker):
    rewards = [lambda physics: physics.torso_height(), lambda physics: physics.horizontal_velocity() > 1.5, "walk"]
    assert len(walker.adapt(rewards, **QUICK)) == 3


def test_a_reward_that_keeps_state_or_draws_numbers_is_refused(slider):
    last, random = [0.0], np.random.default_rng(0)

    def progress(observation, action, next_observation):
        gain, last[0] = next_observation[0] - last[0], next_observation[0]
        return gain

    for reward in (progress, lambda a, b, c: random.random()):
        with pytest.raises(wm.UserError, match="two values for one transition"):
            slider.relabel(reward)


def test_a_reward_may_return_a_tensor_or_an_array_of_one_number(slider):
    expected = slider.relabel("env")[0]
    np.testing.assert_allclose(slider.relabel(lambda a, b, after: torch.tensor(after).sum())[0], expected, atol=1e-6)
    np.testing.assert_allclose(slider.relabel(lambda a, b, after: after)[0], expected, atol=1e-6)


def test_the_forecast_of_an_endless_environment_is_on_evaluations_scale(tmp_path):
    class Endless(gymnasium.Env):
        observation_space = action_space = Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return action, 1 + 0.01 * float(action[0]), False, False, {}

    run = wm.explore(Endless, out=tmp_path / "run", preset="tiny", steps=600, collect={"episode_limit": 1500})
    policy = run.adapt("env", **QUICK)
    assert policy.forecast.expected_return == pytest.approx(policy.evaluate(1).mean, rel=0.03)


class Prize(Slider):
    """It pays 100 once, for ending the episode past 0.9."""

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, 100.0 * (self.x > 0.9), self.x > 0.9, truncated, info


def test_a_reward_for_terminating_is_earned_and_forecast_only_once(tmp_path):
    settings = {"collect": {"envs": 8, "actions_per_update": 8}, "adapt": {"updates": 150, "reward_updates": 150}}
    policy = wm.explore(Prize, out=tmp_path / "run", preset="tiny", steps=2400, explorer="random", **settings).adapt(
        "env"
    )
    assert policy.evaluate(4).mean == 100
    assert 80 < policy.forecast.expected_return <= policy.forecast.expected_high <= 100.001
