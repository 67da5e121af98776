import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Tuple
from scipy.fft import dctn
from torch.testing import assert_close

from tasks.spaces.observations import Spaces
from worldmodel.core.model_learner import LearnerSettings
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.rssm_learner import RssmLearner
from worldmodel.core.waves import Waves
from worldmodel.core.world_model import ModelSettings, WorldModel


def images(*shape):
    return Box(0, 255, shape, np.uint8)


def waves_of(shape, count):
    return Waves(Spaces(images(*shape), Box(0, 1)).images[0], count)


def test_a_flat_image_and_a_single_wave_by_hand():
    waves = waves_of((8, 8), 2)
    assert_close(waves(torch.full((64,), 3.0)), torch.tensor([24.0, 0, 0]))
    across = torch.cos(math.pi * (torch.arange(8) + 0.5) / 8).repeat(8)
    assert_close(waves(across), torch.tensor([0, math.sqrt(32), 0]))


@pytest.mark.parametrize(("shape", "axes"), [((9, 12, 3), (0, 1)), ((4, 9, 12), (1, 2)), ((2, 9, 12, 3), (1, 2))])
@pytest.mark.parametrize("count", [3, 10])
def test_each_channel_has_its_own_transform_wherever_it_lies(shape, axes, count):
    pixels = torch.rand(2, 3, math.prod(shape))
    indices = np.indices(shape)
    expected = dctn(pixels[1, 2].view(shape).numpy(), axes=axes, norm="ortho")[sum(indices[list(axes)]) < count]
    assert_close(waves_of(shape, count)(pixels)[1, 2], torch.as_tensor(expected))


def test_the_distance_between_waves_grows_where_that_between_pixels_cannot():
    dots = torch.eye(32 * 32)[16 * 32 + 12 : 16 * 32 + 18]
    amplitudes = waves_of((32, 32), 6)(dots)
    assert len(set((dots[1:] - dots[0]).norm(dim=1).tolist())) == 1
    assert ((amplitudes - amplitudes[0]).norm(dim=1).diff() > 0).all()


def test_values_count_in_every_row_and_pixels_in_some():
    spaces = Spaces(Tuple([Box(0, 1, (2,)), images(8, 8), Box(0, 1, (1,))]), Box(0, 1))
    model = WorldModel(spaces, ModelSettings(image_waves=2))
    latent, counts = torch.randn(3, 2, model.latent_size), torch.tensor([[0.0, 0], [1, 1], [1, 1]])
    target = model.decoder(latent) + torch.arange(6.0).view(3, 2, 1)
    errors = (learner := RssmLearner(model, LearnerSettings()))._mean_squares(latent, target, counts, every=3)
    of_values, of_pixels = (4 + 9 + 16 + 25) / 6, (0 + 9) / 2
    assert_close(errors, torch.tensor([of_values] * 2 + [of_pixels] * 64 + [of_values] * (1 + 3)))

    batch = Batch(255 * torch.rand(3, 2, 67), torch.zeros(3, 2, 1), *[1 - counts] * 3)
    learner.learn_model(batch)
    assert all(weight.grad.any() for weight in [*model.encoder.parameters(), *model.decoder.parameters()])
