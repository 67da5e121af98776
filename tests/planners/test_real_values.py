"""The actor-critic that learns from real transitions, its explorer, and the choice between the two kinds of value."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import worldmodel as wm
from planners.latent_policy import ActorSettings
from planners.real_values import RealSteps, RealValueActorCritic, two_step_return
from planners.reward_head import RewardHead
from tests.environments import Slider
from tests.learners import exploration
from worldmodel.adaptation import trust
from worldmodel.adaptation.dataset import encode
from worldmodel.adaptation.forecast import forecast
from worldmodel.adaptation.trust import Trust, trust_in
from worldmodel.runs.config import Config

pytestmark = pytest.mark.usefixtures("untracked")


def test_the_two_step_return_by_hand():
    """With γ = ½, rewards 2 and 4, a value of 8 and an ending worth 1."""
    terminal = torch.tensor([[[0.0, 0, 0, 1], [0, 0, 1, 0]]])
    rewards = torch.tensor([2.0, 4]).view(1, 2, 1).expand(1, 2, 4)
    steps = RealSteps(None, rewards, terminal, torch.tensor([[True, False, True, False]]))
    returns = two_step_return(steps, torch.full((1, 4), 8.0), torch.ones(1, 1), 0.5)
    assert returns.tolist() == [[1 + (2 + 4) / 2, 1 + 4, 1 + (2 + 0.5) / 2, 1 + 0.5]]


@pytest.mark.parametrize(
    ("for_a_task", "second_reward", "target"), [(True, 4, 2), (True, -8, 0), (False, 4, 2), (False, -8, -1)]
)
def test_a_tasks_values_forgive_half_of_an_explorers_stumble(for_a_task, second_reward, target):
    """With γ = ½, a first reward of 2 and all values at 0, the actor's own return is 1."""
    model = exploration().agent.model
    head = RewardHead(model, 8) if for_a_task else None
    policy = RealValueActorCritic(model, head, ActorSettings(units=8, discount=0.5))
    for weight in [*policy.critics.parameters(), *policy.slow_critics.parameters()]:
        weight.detach().zero_()
    rewards = torch.tensor([2.0, second_reward]).view(1, 1, 2, 1)
    steps = RealSteps(torch.randn(1, 2, 1, model.latent_size), rewards, torch.zeros(1, 2, 1), torch.ones(1, 1) > 0)
    assert policy.fit_values(steps)["critic/loss"].item() == 2 * target**2


@pytest.mark.parametrize("for_a_task", [True, False])
def test_a_tasks_values_mark_down_actions_that_the_data_lacks(for_a_task):
    """Nothing is ever paid, and the data holds one extreme action. An explorer must stay free to try the others."""
    model = exploration(action_space=Box(-1, 1, (2,))).agent.model
    head = RewardHead(model, 8) if for_a_task else None
    policy = RealValueActorCritic(model, head, ActorSettings(units=32, discount=0.5))
    action, nothing = torch.ones(64, 2), torch.zeros(1, 2, 64)
    first = model.dynamics.imagine_step(0.1 * torch.randn(64, model.latent_size), action)
    latent = torch.stack([first, model.dynamics.imagine_step(first, action)])[None].detach()
    for _ in range(150):
        policy.fit_values(RealSteps(latent, nothing[None], nothing, torch.ones(1, 64) > 0))
    value = policy.value(first[None]).mean().item()
    assert value < -0.1 if for_a_task else abs(value) < 0.02


def test_an_imagined_reward_counts_four_times_as_much_as_the_critics_promise_of_it():
    """With γ = ½, a reward of 1 now and a reward of 1 for ever afterwards would otherwise both be worth 1."""
    model = exploration(action_space=Box(-1, 1, (2,))).agent.model

    def gain(reward, value):
        def head(latent, context):
            return torch.full(latent.shape[:-1], reward)

        policy = RealValueActorCritic(model, head, ActorSettings(units=8, discount=0.5, horizon=3))
        policy._cautious_value = lambda afterstate, context: torch.full((1, *afterstate.shape[:-1]), value)
        policy._continues = lambda latent: torch.ones(latent.shape[:-1])
        return policy._imagined_gain(policy.imagine(torch.randn(1, 5, model.latent_size), horizon=2), torch.ones(1, 5))

    assert (gain(1.0, 0.0).item(), gain(0.0, 1.0).item()) == (4 / 2, 1 / 2)  # imagination has half of the weight


@pytest.mark.parametrize("actions", [Box(-1, 1, (2,)), Discrete(2)])
def test_the_actor_finds_the_action_that_really_paid(actions):
    """The model is untrained and there is no reward head, so only the real transitions can tell."""
    model = exploration(action_space=actions).agent.model
    policy = RealValueActorCritic(model, None, ActorSettings(units=32, discount=0.5))
    for _ in range(150):
        latent, action = 0.1 * torch.randn(128, model.latent_size), model.actions.uniform(128)
        after = model.dynamics.imagine_step(latent, action).expand(1, 2, -1, -1)
        policy.fit_values(
            RealSteps(after, action[:, 1].expand(1, 1, 2, -1), torch.ones(1, 2, 128), torch.ones(1, 128) < 0)
        )
        policy.improve(latent[None], torch.zeros(1, 128))
    assert policy.actor.mode(latent)[:, 1].mean() > 0.7
    assert policy.value(latent[None]).mean().item() == pytest.approx(0.45, abs=0.12)  # (1 − γ) · a reward near 1


@pytest.mark.parametrize("planner", ["actor", "mpc"])
def test_real_values_solve_a_task_with_no_step(slider, planner):
    policy = slider.adapt("env", planner=planner, adapt={"values": "real"})
    imagined = slider.adapt("env", planner=planner, adapt={"values": "imagined"})
    assert (policy.forecast.values, imagined.forecast.values) == ("real", "imagined")
    assert policy.evaluate(3).mean == pytest.approx(imagined.evaluate(3).mean, abs=1)
    assert policy.forecast.expected_low <= policy.evaluate(3).mean <= policy.forecast.expected_high


def test_a_model_is_trusted_only_while_it_predicts(slider):
    episodes = list(slider.episodes())
    dataset = encode(slider.model, episodes, [np.zeros((len(each), 1)) for each in episodes])
    right, wrong = (trust_in(slider.model, dataset._replace(action=sign * dataset.action)) for sign in (1, -1))
    assert right.rollout_error < 0.06 < 0.3 < wrong.rollout_error
    assert wrong.control == pytest.approx(0.5, abs=0.15)  # another action is √2 σ away, and the opposite one 2 σ
    assert right.control > 5
    assert right.typical_error < 0.045 < wrong.typical_error
    assert (right.values, wrong.values, Trust(0.2, 1, 0.1).values) == ("imagined", "real", "real")
    assert {each.values for each in (Trust(0.3, 3, 0.3), Trust(0.05, 0, 0.05), Trust(0.2, 0, 0.01))} == {"imagined"}


def test_with_its_real_misses_the_model_imagines_what_happened(slider, monkeypatch):
    monkeypatch.setattr(trust, "_MISSES", len(episode := next(slider.episodes())))
    dataset = encode(slider.model, [episode], [np.zeros((len(episode), 1))])
    states, misses = dataset.latent.float(), trust.real_misses(slider.model, dataset)
    imagined = slider.model.dynamics.imagine_step(states[:-1], dataset.action[1:], misses[1:])
    torch.testing.assert_close(imagined, states[1:], atol=3e-3, rtol=0)


def test_a_forecast_far_above_the_data_has_a_warning_unless_the_model_is_precise(slider):
    """Even where the values are imagined: a walker has been forecast 969 so, and earned 53."""
    task, episodes = slider.adapt("env")._task, list(slider.episodes())
    whole = encode(slider.model, episodes, [each.rewards[:, None] for each in episodes])
    span = 20 * (whole.rewards.max() - whole.rewards.min())

    def outlook(dataset, error):
        return forecast(slider.model, task, dataset, whole.starts, 20, None, Trust(error, 3, error))

    def warning(shortfall, error):
        """The first actions are made one episode, which earns that share of the range less than the forecast."""
        later = whole.rewards[0].cumsum(0) > outlook(whole, error).expected_return - shortfall * span
        return outlook(whole._replace(episode=later.cumsum(0)), error).warning

    assert "far above" in warning(0.2, error=0.3)
    assert warning(0.2, error=0.01) is warning(0.08, error=0.3) is None


def test_a_policy_that_goes_where_the_ensemble_disagrees_gets_a_warning_and_a_wider_interval(slider):
    """A finger has been forecast 775 at a disagreement of 6.4, and earned 64."""
    task, episodes = slider.adapt("env")._task, list(slider.episodes())
    whole = encode(slider.model, episodes, [each.rewards[:, None] for each in episodes])

    def outlook(spread):
        torch.manual_seed(0)
        return forecast(slider.model, task, whole._replace(spread=spread), whole.starts, 20, None, Trust(0, 3, 0))

    imagined = outlook(1).disagreement
    gain = outlook(1).expected_return - 20 * whole.rewards.min().item()
    for ratio, doubt in ((1, 0.2), (1.9, 0.2), (2.1, 0.21), (6, 0.6)):
        found = outlook(imagined / ratio)
        assert found.expected_return - found.expected_low == pytest.approx(doubt * gain, rel=1e-3)
        assert f"disagrees {ratio:.1f} times" in found.warning if ratio > 2 else found.warning is None


def test_a_model_that_cannot_predict_gets_real_values(tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1500, noise=6)
    policy = run.adapt("env", adapt={"updates": 2, "reward_updates": 60})
    assert policy.forecast.values == run.policy("env").forecast.values == "real"


def test_the_novelty_explorer_goes_where_random_actions_seldom_do(tmp_path):
    settings = {"preset": "tiny", "steps": 3200, "collect": {"envs": 8, "actions_per_update": 8}}
    runs = [wm.explore(Slider, out=tmp_path / name, explorer=name, **settings) for name in ("novelty", "random")]
    novelty, random = (np.mean([abs(each.observations[-1][0]) for each in list(run.episodes())[-40:]]) for run in runs)
    assert novelty > 1.5 * random


def test_the_default_is_two_explorers_and_each_holds_random_actions():
    module = exploration(explorer=Config().explorer)
    assert list(module.explorer.parts()) == ["disagreement", "novelty"]
    assert module.explorer.initial_state(torch.zeros(3, 40)).shape == (3, 4, 2)
    assert {"disagreement/actor/return", "novelty/actor/return"} <= module.update().keys()


def test_the_models_learning_rate_falls_over_the_end_of_the_budget():
    learner = exploration(**{"train.learning_rate": 1, "train.annealed_share": 0.4}).learner
    rates = [learner.learning_rate(progress) for progress in (0, 0.6, 0.8, 1, 0.5)]
    assert rates == pytest.approx([1, 1, 0.5, 0.05, 1])
