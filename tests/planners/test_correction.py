"""Real transitions correct what the model gets wrong."""

import numpy as np
import pytest
import torch

import worldmodel as wm
from planners.correction import value_gap
from tests.environments import Stepper, near
from worldmodel.adaptation.dataset import encode
from worldmodel.core.rssm import RSSM

pytestmark = pytest.mark.usefixtures("untracked")


def test_the_gap_by_hand():
    """At γ = 0.75, a value of 0.5 is worth 2 in rewards, and 1.5 one step earlier."""
    assert value_gap(*torch.tensor([1, 0.5, 0.25, 0]), discount=0.75).item() == 0.75 + 1.5


def test_the_datasets_transitions_happened_also_at_the_starts_of_episodes(slider):
    episodes, model = list(slider.episodes())[:3], slider.model
    dataset = encode(model, episodes, [np.zeros((20, 1))] * 3, sample=True)
    before, action, after = dataset.transitions(torch.arange(60))
    observations = np.stack([each.observations for each in episodes])
    np.testing.assert_allclose(model.decode(before), observations[:, :-1].reshape(60, 1), atol=0.15)
    np.testing.assert_allclose(model.decode(after), observations[:, 1:].reshape(60, 1), atol=0.15)
    np.testing.assert_array_equal(action, np.concatenate([each.unit_actions for each in episodes]))
    assert not torch.equal(dataset.sampled, dataset.latent)


def test_a_model_that_has_its_actions_backwards_misleads_only_an_uncorrected_policy(slider, monkeypatch):
    imagine = RSSM.imagine_step
    monkeypatch.setattr(
        RSSM, "imagine_step", lambda self, latent, action, noise=None: imagine(self, latent, -action, noise)
    )
    settings = {"reward_updates": 100, "updates": 200}
    assert slider.adapt(near(1), adapt=settings).evaluate(3).mean < -30
    assert slider.adapt(near(1), adapt=settings | {"correction": True}).evaluate(3).mean > -17  # at random, -20


def test_discrete_actions_and_termination_are_learned_with_it(tmp_path):
    settings = {"explorer": "disagreement-rnd", "collect": {"envs": 8, "actions_per_update": 8}}
    run = wm.explore(Stepper, out=tmp_path / "run", preset="tiny", steps=1600, **settings)
    policy = run.adapt("env", adapt={"updates": 150, "reward_updates": 150})
    evaluation = policy.evaluate(3)
    assert run.config.adapt.correction
    assert evaluation.mean > 8  # it goes right, and stops short of falling off
    assert evaluation.terminated == 0
