"""The model as a simulator."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.utils.env_checker import check_env

import worldmodel as wm
from tasks.spaces.observations import Spaces
from tests.environments import Slider, near

pytestmark = pytest.mark.usefixtures("untracked")


@pytest.mark.parametrize("reward", ["env", near(0)])
def test_it_follows_the_real_environment_and_pays_its_reward(slider, reward):
    env, real = slider.imagined_env(reward), Slider()
    check_env(env, skip_render_check=True)
    env.reset(options={"observation": real.reset(seed=1)[0]})
    for step in range(20):
        action = np.float32([0.8 if step % 8 < 4 else -0.6])
        (seen, paid, terminated, truncated, info), truth = env.step(action), real.step(action)
        assert step > 6 or seen == pytest.approx(truth[0], abs=0.2)
        assert paid == pytest.approx(seen[0] if reward == "env" else reward(None, None, seen), abs=0.2)
        assert (terminated, truncated) == truth[2:4]
        assert info["disagreement"] > 0


def test_it_passes_the_checker_with_a_dict_and_a_reward_of_physics(cartpole):
    env = wm.load(cartpole).imagined_env(lambda physics: physics.cart_position())
    check_env(env, skip_render_check=True)
    assert (env.observation_space, env.action_repeat) == (wm.make_env("dmc/cartpole").observation_space, 4)


def test_the_model_predicts_in_the_environments_own_form(slider):
    predicted = slider.model.predict([np.float32([0]), np.float32([0.2])], np.float32([[1], [1], [-1]]))
    assert np.ravel(predicted) == pytest.approx([0.4, 0.2], abs=0.1)
    assert all(each in Slider.observation_space for each in predicted)
    with pytest.raises(wm.UserError, match="as many actions"):
        slider.model.predict([[0], [0]], [[1]])


def test_a_prediction_becomes_the_nearest_valid_observation():
    parts = {"a": Box(0, 1, (2,)), "b": Discrete(3, start=5), "c": MultiBinary(2), "d": MultiDiscrete([2, 2])}
    space, flat = Dict(parts), np.array([-1, 0.5, 0.1, 0.3, 0.2, 0.4, 1.7, 0.9, 0.1, -0.3, 0.2])
    found = Spaces(space, Discrete(2)).nearest(flat, flat)
    assert found in space
    assert [np.ravel(each).tolist() for each in found.values()] == [[0, 0.5], [6], [0, 1], [0, 1]]
