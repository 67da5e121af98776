"""A scan's stages give the values and gradients that autograd finds through a plain loop."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from torch import nn, tensor
from torch.testing import assert_close

from planners.actor_critic import ActorCritic
from planners.latent_policy import ActorSettings
from planners.reward_head import RewardHead
from planners.reward_streams import TaskReward
from tasks.spaces.observations import Spaces
from worldmodel.core.model_learner import LearnerSettings
from worldmodel.core.nn.compute import ComputeSettings, compute_context
from worldmodel.core.nn.scan import scan
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.rssm_learner import RssmLearner
from worldmodel.core.world_model import ModelSettings, WorldModel

STAGED = ComputeSettings(device="cpu", precision="float32", threads=1)
LOOP = ComputeSettings(device="cpu", precision="float32", threads=1, compile=False)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The stages run as they were cut, because the C++ compiler is slow. `test_fast_path` goes through it."""
    made = []
    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda graph, *_, **__: made.append(graph) or graph)
    return made


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(tensor([[2.0]]))

    def step(self, state, x):
        return (state @ self.weight + x,)


def model_of(actions, cell="deep"):
    settings = ModelSettings(units=16, recurrent=8, cell=cell, ensemble_units=4)
    return WorldModel(Spaces(Box(-9, 9, (3,)), actions), settings)


def values_and_gradients(settings, function, sources):
    with compute_context(settings, seed=1):
        outputs = function()
        loss = sum((each * torch.randn(each.shape)).sum() for each in outputs)
        return outputs, [each.requires_grad for each in outputs], torch.autograd.grad(loss, sources)


def test_a_linear_filter_by_hand():
    """s₂ = w²s₀ + w x₁ + x₂, with w = 2 and s₀ = 3."""
    network, start, x = Filter(), tensor([[3.0]], requires_grad=True), tensor([[[5.0]], [[7.0]]], requires_grad=True)
    with compute_context(STAGED, seed=0):
        (states,) = scan(network.step, start, x)
        states[-1].sum().backward()
    assert states.flatten().tolist() == [11, 29]
    assert (start.grad.item(), x.grad.flatten().tolist(), network.weight.grad.item()) == (4, [2, 1], 17)


def test_it_follows_weights_that_change_and_traces_again_only_when_they_are_frozen(graphs):
    network, start = Filter(), torch.ones(1, 1, requires_grad=True)
    with compute_context(STAGED, seed=0):
        for weight, length in ((2, 2), (3, 2), (3, 4)):
            network.weight.data.fill_(weight)
            assert scan(network.step, start, torch.zeros(length, 1, 1))[0][-1].item() == weight**length
        before = len(graphs)
        scan(network.step, start, torch.zeros(2, 1, 1))
        assert len(graphs) == before
        network.requires_grad_(False)
        scan(network.step, start, torch.zeros(2, 1, 1))[0].sum().backward()
    assert (start.grad.item(), network.weight.grad) == (3 + 9, None)


@pytest.mark.parametrize("cell", ["deep", "gru"])
def test_observing(cell, graphs):
    model = model_of(Box(-1, 1, (2,)), cell)
    learner, embedding = RssmLearner(model, LearnerSettings()), torch.randn(4, 5, 16, requires_grad=True)
    batch = Batch(None, torch.randn(4, 5, 2), None, None, (torch.rand(4, 5) < 0.3).float())

    def observe():
        latent, posterior = learner._observe(batch, embedding)
        return latent, *posterior

    sources = [embedding, *(weight for name, weight in model.dynamics.named_parameters() if "prior" not in name)]
    assert_close(*(values_and_gradients(each, observe, sources) for each in (STAGED, LOOP)), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 3


@pytest.mark.parametrize(
    ("actions", "members", "context_size"),
    [(Box(-1, 1, (2,)), 1, 0), (Box(-1, 1, (2,)), 3, 2), (Discrete(3), 2, 0), (Tuple([Discrete(3), Box(0, 1)]), 1, 0)],
)
def test_imagining(actions, members, context_size):
    model = model_of(actions).requires_grad_(False)
    policy = ActorCritic(
        model, [TaskReward(RewardHead(model, 4))], ActorSettings(units=8, horizon=3), members, context_size
    )
    starts, context = torch.randn(members, 5, 16), torch.randn(members, 5, context_size) if context_size else None

    def imagine():
        transitions, *others, _ = policy.imagine(starts, context)
        return *transitions, *others

    sources = list(policy.actor.parameters())
    assert_close(*(values_and_gradients(each, imagine, sources) for each in (STAGED, LOOP)), rtol=1e-4, atol=1e-4)
