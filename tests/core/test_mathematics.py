import copy
import math

import pytest
import torch
from gymnasium.spaces import Box
from torch import tensor
from torch.testing import assert_close

from planners.mpc import mppi_weights
from planners.returns import lambda_returns, survival
from tasks.spaces.observations import Spaces
from tests.learners import exploration
from worldmodel.adaptation.dataset import sample_indices
from worldmodel.core.ensemble import spread
from worldmodel.core.nn import activations
from worldmodel.core.nn.compute import ComputeSettings, compute_context, uncompiled
from worldmodel.core.nn.copies import ema_update, frozen_view, target_copy
from worldmodel.core.nn.distributions import Gaussian, kl_divergence, squashed_sample
from worldmodel.core.nn.layers import MLP, Linear
from worldmodel.core.nn.soap import Soap, _eigenbasis, clip_by_member
from worldmodel.core.normaliser import Normaliser
from worldmodel.core.rssm_learner import inverse_error_weights, kl_scale
from worldmodel.evaluation.returns import bootstrap_interval


def over_time(*values):
    return tensor(values, dtype=torch.float32).view(1, -1, 1)


@pytest.mark.parametrize(
    ("mix", "expected"),
    [
        (0.0, (1 + 5, 2 + 10)),  # one-step targets
        (1.0, (1 + 1 + 5, 2 + 10)),  # the Monte Carlo return, closed by the last value
        (0.5, (1 + 0.5 * (5 + 6), 2 + 10)),
    ],
)
def test_lambda_returns(mix, expected):
    assert_close(lambda_returns(over_time(1, 2), over_time(10, 20), over_time(0.5, 0.5), mix), over_time(*expected))


def test_termination_stops_the_return_at_that_step_only():
    returns = lambda_returns(over_time(1, 2, 4), over_time(9, 9, 8), over_time(1, 0, 1), 1.0)
    assert_close(returns, over_time(3, 2, 12))


def test_survival():
    assert_close(survival(tensor([[1.0]]), over_time(0.5, 0.5, 0)), over_time(1, 0.5, 0.25))


def test_kl_divergence():
    p, q = Gaussian(tensor([1.0, 0]), tensor([1.0, 3])), Gaussian(tensor([0.0, 0]), tensor([2.0, 3]))
    assert kl_divergence(p, q).item() == pytest.approx(math.log(2) + 2 / 8 - 0.5)


def test_squashed_entropy():
    action, entropy = squashed_sample(Gaussian(tensor([0.5]), tensor([0.5])), tensor([1.0]))
    assert action.item() == pytest.approx(0.761594)
    assert entropy.item() == pytest.approx(0.725791 + math.log(1 - 0.761594**2), abs=1e-5)


def test_spread_is_the_mean_standard_deviation():
    assert spread(tensor([[1.0, 5], [3, 11]])).item() == pytest.approx((1 + 3) / 2)


def test_mppi_weights_ignore_the_rewards_scale():
    for scale in (1, 1e-4):
        weights = mppi_weights(tensor([[3.0], [5.0]]) * scale, temperature=2)
        assert_close(weights, tensor([[1], [math.e]]) / (1 + math.e))


def test_normaliser():
    normaliser = Normaliser(Spaces(Box(0, 1), Box(0, 1)))
    normaliser.track(tensor([[100.0], [300.0]]))
    assert normaliser(tensor([400.0])).item() == pytest.approx(2 * math.asinh(1), rel=1e-5)
    assert_close(normaliser.invert(normaliser(tensor([-7000.0]))), tensor([-7000.0]))


def test_an_angle_gains_its_cosine_and_sine_which_are_alike_in_every_turn():
    normaliser = Normaliser(Spaces(Box(-99, 99, (2,)), Box(0, 1), angles=[1]))
    seen = tensor([[9, math.pi / 3 + turns * math.tau] for turns in (-1, 0, 1, 5)])
    standard = normaliser(seen)
    assert_close((standard[:, 2:] / 2).sinh() * 2, tensor([[0.5, 0.75**0.5]] * 4), atol=1e-3, rtol=0)
    assert_close(normaliser.invert(standard), seen)


def test_bootstrap_interval_is_about_two_standard_errors():
    low, high = bootstrap_interval([0.0, 1.0] * 50)
    assert (low, high) == pytest.approx((0.4, 0.6), abs=0.011)


def test_draw_follows_the_weights():
    rows = sample_indices(tensor([[0.0, 1, 0, 3]]).cumsum(1), 4000)
    assert_close(rows[0].bincount() / 4000, tensor([0, 0.25, 0, 0.75]), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "error"), [("tanh", 2e-4), ("sigmoid", 1e-4), ("silu", 6e-4), ("layer_norm", 1e-5), ("asinh", 1e-6)]
)
def test_the_activations_of_compiled_code_are_close_to_torchs(name, error):
    x, gradient = torch.linspace(-30, 30, 6000).view(60, 100).T.requires_grad_(), torch.rand(100, 60)
    results = []
    for tracing in (True, False):
        with (
            compute_context(ComputeSettings(device="cpu", precision="bfloat16", compile=False), 0),
            uncompiled(tracing),
        ):
            y = getattr(activations, name)(x)
        results.append((y, *torch.autograd.grad(y, x, gradient)))
    assert not torch.equal(results[0][0], results[1][0])
    assert_close(*results, rtol=0, atol=error)


def test_members_compute_what_they_would_alone():
    together, alone, x = MLP(3, 8, 2, 2, members=4), MLP(3, 8, 2, 2), torch.randn(4, 5, 6, 3)
    alone.load_state_dict({name: value[2:3] for name, value in together.state_dict().items()})
    assert_close(together(x)[2], alone(x[2]))


def test_clipping_treats_each_member_apart():
    clipped = clip_by_member(tensor([[3.0, 4], [0.3, 0.4], [30, 40]]), limit=1)
    assert_close(clipped, tensor([[0.6, 0.8], [0.3, 0.4], [0.6, 0.8]]))


def take_three_steps(x, *learners):
    for optimiser, network in learners * 3:
        optimiser.zero_grad()
        network(x).square().sum().backward()
        optimiser.step()


def test_soap_is_adam_until_its_first_turn():
    ours, x = Linear(3, 2), torch.randn(8, 3)
    theirs = target_copy(ours).requires_grad_(True)
    soap, adam = Soap(ours.parameters(), 0.1, clip=1e9), torch.optim.Adam(theirs.parameters(), 0.1, (0.9, 0.99))
    take_three_steps(x, (soap, ours), (adam, theirs))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_weight_decay_is_adamws_on_matrices_alone():
    ours, x = Linear(3, 2), torch.randn(8, 3)
    theirs = target_copy(ours).requires_grad_(True)
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.1, (0.9, 0.99), weight_decay=0.5)
    soap = Soap(ours.parameters(), 0.1, clip=1e9, weight_decay=0.5)
    take_three_steps(x, (soap, ours), (adamw, theirs))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_soap_fits_a_network_closer_than_adam_does():
    waves, losses = torch.randn(4, 8), []
    for kind in ("soap", "adam"):
        network = MLP(4, 32, 2, 8)
        optimiser = Soap(network.parameters(), 0.01, clip=1e9, kind=kind)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: min(1, 2 - done / 300))
        for _ in range(600):
            x = torch.randn(128, 4)
            optimiser.minimise((network(x) - (x @ waves).sin()).square().mean())
            schedule.step()
        x = torch.randn(4000, 4)
        losses.append((network(x) - (x @ waves).sin()).square().mean().item())
    assert losses[0] < losses[1] / 1.5


def test_an_eigenbasis_is_found_in_float64_where_float32_fails(monkeypatch):
    eigh = torch.linalg.eigh

    def fragile(matrix):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError
        return eigh(matrix)

    covariance, expected = tensor([[[2.0, 1], [1, 2]]]), torch.full((1, 2, 2), 0.5**0.5)
    assert_close(_eigenbasis(covariance).abs(), expected)
    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    assert_close(_eigenbasis(covariance).abs(), expected)


def test_a_frozen_view_follows_at_once_and_a_slow_copy_slowly():
    layer = Linear(1, 1)
    view, slow = frozen_view(layer), target_copy(layer)
    layer.bias.data.add_(4)
    ema_update(slow, layer, 0.25)
    assert (view.bias.item(), view.bias.requires_grad, slow.bias.item()) == (4, False, 1)


def test_precision_favours_exact_features_and_keeps_the_mean_error():
    error, share = tensor([0.019, 0.981]), tensor([0.5, 0.5])
    weight = inverse_error_weights(error, share)
    assert (weight[0] / weight[1]).item() == pytest.approx(0.992 / 0.030, rel=1e-4)
    assert (share * weight * error).sum().item() == pytest.approx(0.5)


def test_soap_goes_on_from_its_state_dict_as_it_would_have():
    network, x = MLP(3, 8, 1, 2), torch.randn(16, 3)
    optimiser = Soap(network.parameters(), 0.01, clip=1)
    for _ in range(3):
        optimiser.minimise(network(x).square().mean())
    twin = copy.deepcopy(network)
    second = Soap(twin.parameters(), 0.5, clip=1)
    second.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    for _ in range(3):  # past its first change of basis
        optimiser.minimise(network(x).square().mean())
        second.minimise(twin(x).square().mean())
    assert_close(twin.state_dict(), network.state_dict(), rtol=0, atol=0)


def test_the_kl_pulls_less_in_small_observations():
    assert [kl_scale(features) for features in (2, 12, 24, 90)] == [0.05, 0.25, 1, 1]


@pytest.mark.parametrize(
    ("settings", "kl_part"),
    [({}, 1 + 0.3 * 0.05), ({"train.kl_scaling": False}, 1.3), ({"train.free_nats": 5}, 0)],
)
def test_the_models_loss_by_hand(settings, kl_part):
    """Both decodings miss two features by 1 and 3, and the posterior's 8 means lie one deviation from the prior's."""
    learner = exploration(**settings).learner
    for layer in (learner.model.decoder.vector.output, learner.model.dynamics.prior_head):
        torch.nn.init.zeros_(layer.weight)
    std, zero = torch.full((1, 1, 8), math.log(1 + math.exp(-1)) + 0.03), torch.zeros(1, 1)
    loss, _, metrics = learner._loss(tensor([[[1.0, 3.0]]]), zero, zero, torch.zeros(1, 1, 40), Gaussian(std, std))
    continuation = math.log(1 + math.exp(-3))
    assert [value.item() for value in metrics.values()] == pytest.approx([5, 5, 4, continuation], rel=1e-5)
    assert loss.item() == pytest.approx(24 * (3 * 5 + 10 * 5) + 4 * kl_part + continuation, rel=1e-6)
