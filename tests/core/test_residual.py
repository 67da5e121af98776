"""The model whose state is the observation."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.core.model_learner import LearnerSettings
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.residual_learner import learner_for
from worldmodel.core.world_model import ModelSettings, WorldModel

OBSERVED = ModelSettings(state="observed", units=32)


def slider_and_stone(length=8, count=64):
    """A slider moves by a tenth of the action. A stone lies anywhere, and is kicked one way in a tenth of the steps."""
    action, first = 2 * torch.rand(length, count, 1) - 1, torch.zeros(length, count)
    steps = torch.cat([0.1 * action, 0.5 * (torch.rand_like(action) < 0.1)], -1)
    first[0] = 1
    return Batch(torch.randn(count, 2) + steps.cumsum(0), action, 0 * first, 0 * first, first)


def test_it_learns_the_motion_and_hardly_lets_rare_kicks_move_what_rests():
    model = WorldModel(Spaces(Box(-9, 9, (2,)), Box(-1, 1, (1,))), OBSERVED)
    learner = learner_for(model, LearnerSettings())
    for update in range(300):
        learner.optimiser.param_groups[0]["lr"].fill_(learner.learning_rate(update / 300))
        learner.learn(slider_and_stone())
    slider, stone = model.predict([np.float32([-0.5, 0.3])], [np.float32([0.8])] * 10)[-1]
    assert slider == pytest.approx(0.3, abs=0.04)
    assert stone == pytest.approx(0.3, abs=0.1)  # the mean would have drifted by 0.5


def test_a_sequence_read_at_once_is_what_the_agent_perceives_step_by_step():
    model, batch = WorldModel(Spaces(Box(-9, 9, (2,)), Box(-1, 1, (1,))), OBSERVED), slider_and_stone(5, 3)
    batch.first[3, 1] = 1
    latent = torch.zeros(3, model.latent_size)
    for t, at_once in enumerate(learner_for(model, LearnerSettings()).encode(batch).latent):
        latent = model.perceive(latent, batch.action[t], batch.observation[t], batch.first[t])
        torch.testing.assert_close(latent, at_once)
        torch.testing.assert_close(model.decode(latent), batch.observation[t])


def test_images_cannot_be_the_state():
    with pytest.raises(UserError, match="images"):
        WorldModel(Spaces(Box(0, 255, (16, 16, 3), np.uint8), Box(-1, 1, (1,))), OBSERVED)
