"""Explorers and policies that learn in imagination."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import worldmodel as wm
from planners.actor_critic import ActorCritic
from planners.mpc import Mpc, MpcSettings
from planners.objectives.base import Transitions
from planners.random_actions import RandomPolicy, StickyRandomActions
from planners.registry import find
from planners.reward_head import RewardHead
from planners.reward_streams import TaskReward
from tests.environments import Dot, Slider
from tests.learners import exploration
from worldmodel.core.nn.copies import frozen_view
from worldmodel.runs.checkpoints import read_tensors

pytestmark = pytest.mark.usefixtures("untracked")
BRIEF = {"preset": "tiny", "steps": 2400, "collect": {"envs": 8, "actions_per_update": 16}}


class Left(wm.Objective):
    def score(self, transitions):
        return -transitions.next_state[..., 0]


class Right(wm.Objective):
    def score(self, transitions):
        return transitions.next_state[..., 0]


def test_each_stream_has_its_own_critic_and_discount():
    """With rewards of 1 and critics of 0, the Monte Carlo return of 4 actions is 1 − γ⁴."""
    settings = {"task_weight": 2, "objectives.rnd.discount": 0.5, "actor.td_lambda": 1, "adapt.actor.discount": 0.9}
    explorer = exploration(explorer="rnd", **settings).explorer.planner
    for stream, critic in zip(explorer.streams, explorer.slow_critics, strict=True):
        torch.nn.init.ones_(stream.head.head.output.bias)
        torch.nn.init.zeros_(critic.output.weight)
    explorer._continues = lambda latent: torch.ones(latent.shape[:-1])
    returns = explorer._actor_loss(explorer.imagine(torch.randn(1, 3, 40)), torch.ones(1, 3))[1]
    assert returns[:, 0, 0, 0].tolist() == pytest.approx([1 - 0.5**4, 1 - 0.9**4])


def test_each_imagined_step_draws_a_miss_and_a_part_of_another_lasts_for_the_rollout():
    """With misses of 0 and 1, a rollout's noise is 0 or 1 throughout, or else 0.3 or 1.3."""
    module = exploration(**{"actor.noise": 0, "actor.horizon": 20})
    policy = module.explorer.planner
    policy.misses = torch.tensor([[0.0] * 8, [1.0] * 8])
    imagined = policy.imagine(torch.randn(1, 30, 40)).transitions.next_state[0]
    noise = module.agent.model.dynamics.noise_of(imagined).transpose(0, 1)
    assert {tuple(sorted({round(each, 2) for each in row.flatten().tolist()})) for row in noise} == {(0, 1), (0.3, 1.3)}


@pytest.mark.parametrize(
    "explorer", ["pseudo-count", "icm", "prediction-error", "reachability", "learning-progress", "count"]
)
def test_each_bonus_reaches_the_actor_from_images(explorer, tmp_path):
    """The head begins at 0 and the critics near it, so the bonus is what moves the explorer's returns."""
    run = wm.explore(Dot, out=tmp_path / "run", preset="tiny", steps=400, explorer=explorer, collect={"prefill": 80})
    weights = read_tensors(run.path / "checkpoints/latest.safetensors")
    assert run.metrics()[-1]["bonus/mean"] != 0
    assert weights["weights/explorer.planner.streams.0.head.head.output.weight"].abs().mean() > 1e-3  # it began at 0
    assert abs(run.metrics()[-1]["actor/return"]) > 1e-3


def test_ones_own_objective_steers_the_explorer(tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", explorer=Left, **BRIEF)
    assert np.mean([episode.rewards.sum() for episode in run.episodes()][-16:]) < -10
    assert run.adapt("env").label == "zero-shot"
    with pytest.raises(wm.UserError, match="Name it again"):
        wm.explore(Slider, out=run.path, steps=3000)


def test_two_explorers_share_the_environments_and_each_has_its_metrics(tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", explorer=[Left, Right], **BRIEF)
    last = list(run.episodes())[-32:]
    assert np.mean([each.rewards.sum() for each in last if each.env_index % 2 == 0]) < -10
    assert np.mean([each.rewards.sum() for each in last if each.env_index % 2 == 1]) > 10
    assert {"Left/actor/return", "Right/actor/return", "Left/bonus/mean", "bonus/mean"} <= run.metrics()[-1].keys()


def test_objectives_share_an_actor_with_their_own_weights_and_metrics():
    module = exploration(explorer="rnd+disagreement", **{"objectives.disagreement.weight": 0.5})
    metrics = module.update()
    assert [stream.weight for stream in module.explorer.planner.streams] == [1, 0.5]
    assert metrics["rnd/bonus/mean"] == metrics["bonus/mean"] != metrics["disagreement/bonus/mean"]


@pytest.mark.parametrize(
    ("given", "cause"), [("rnd+random", "random is not one"), ("rnd,rnd", "twice"), ([], "at least")]
)
def test_what_cannot_be_combined_is_refused(given, cause):
    with pytest.raises(wm.UserError, match=cause):
        find(given)


def test_a_latent_objective_watches_learns_and_runs_as_written(tmp_path):
    seen, counts = [], []

    class Watcher(wm.Objective):
        reads = "latent"

        def watch(self, transitions, first):
            seen.append(transitions)

        def learn(self, transitions):
            counts.append(1)

        def score(self, transitions):
            return transitions.action[..., 0]

    run = wm.explore(Slider, out=tmp_path / "run", explorer=Watcher, **BRIEF)
    assert (len(seen), len(counts)) == (2400 // 8, run.info()["updates"])
    torch.testing.assert_close(seen[0].next_state, seen[1].state)
    assert seen[0].state.shape == (8, run.model.latent_size)
    assert np.mean([episode.rewards.sum() for episode in run.episodes()][-16:]) > 10
    assert not exploration(explorer=Watcher).explorer.capturable


def test_an_episodic_objective_is_scored_when_it_happens_and_never_on_replay():
    class Clock(wm.Objective):
        episodic, age = True, 0

        def watch(self, transitions, first):
            self.age += 1

        def score(self, transitions):
            return torch.full((len(transitions.state),), float(self.age))

    module = exploration(explorer=Clock)
    for first in (1.0, 0.0, 0.0):
        module.explorer.watch(Transitions(*torch.zeros(3, 1, 2)), torch.tensor([first]), torch.zeros(1, 40))
    assert module.update()["bonus/mean"] == pytest.approx(1, abs=0.2)  # of 0, 1 and 2; on replay it would be 3


def test_one_policy_follows_its_context():
    """The next observation is the action, and the reward is for its first value being at the goal."""
    module = exploration(explorer="random")
    for _ in range(150):
        module.learn()
    model = frozen_view(module.learner.model)
    head = RewardHead(model, 32, context_size=1)
    head.scale.fill_(1)
    policy = ActorCritic(model, [TaskReward(head)], module.config.adapt.actor, context_size=1)
    for _ in range(250):
        batch, latent, _ = module.learner.learn_model(module.replay.sample(32, 4))[0]
        latent, goal = latent.flatten(0, 1)[None], 2 * torch.rand(1, 128, 1) - 1
        head.fit(latent, -(batch.observation.flatten(0, 1)[:, 0] - goal[..., 0]).square(), goal)
        policy.improve(latent[:, :32], torch.zeros(1, 32), goal[:, :32])
    goals = torch.tensor([[-0.6], [0.6]])
    for planner in (policy, Mpc(model, head, policy, MpcSettings())):
        actions = planner.act(latent[0, :2], planner.initial_state(latent[0, :2]), False, context=goals)[0]
        torch.testing.assert_close(actions[:, :1], goals, atol=0.3, rtol=0)


def test_random_components_are_held_for_longer_in_later_environments():
    model = exploration().agent.model
    still = RandomPolicy(model)
    still._uniform = lambda count, mask: torch.zeros(count, 2)
    planner, latent, actions = StickyRandomActions(still, model.actions, 32), torch.zeros(2, 40), []
    state = planner.initial_state(latent)
    for _ in range(3000):
        action, state = planner.act(latent, state, explore=True)
        actions.append(action)
    actions = torch.stack(actions)
    changes = (actions[1:] != actions[:-1]).any(-1).float().mean(0)
    assert changes[0] > 0.5
    assert changes[1] < 1 / 32
    assert (actions[:, 0] != 0).float().mean() == pytest.approx(0.29, abs=0.04)
    assert not planner.act(latent, state, explore=False)[0].any()


def test_no_planner_chooses_a_masked_class():
    module = exploration(action_space=Discrete(2))
    model, latent = module.agent.model, torch.randn(64, 40)
    policy = module.explorer.planner
    mpc = Mpc(model, RewardHead(model, 8), policy, MpcSettings(deviation=3))
    for planner in (module.explorer, policy, RandomPolicy(model), mpc):
        state = planner.initial_state(latent)
        for explore in (True, True, True, False):
            mask = torch.eye(2, dtype=torch.bool)[torch.randint(2, (64,))]
            action, state = planner.act(latent, state, explore, mask)
            assert torch.equal(action, mask.float())


def test_plan2explore_as_published_has_none_of_our_departures_and_learns(tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", explorer="plan2explore", **BRIEF)
    config = run.config
    assert (config.collect.longest_hold, config.train.prediction_weight, config.model.cell) == (0, 0, "gru")
    assert run.metrics()[-1]["model/reconstruction"] < 0.3 * run.metrics()[1]["model/reconstruction"]
    assert run.adapt("env", adapt={"updates": 60}).evaluate(3).mean > 15
