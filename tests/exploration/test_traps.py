"""Faults that published implementations of Plan2Explore have had."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

import worldmodel as wm
from planners.reward_head import RewardHead
from tests.environments import Echo, Slider, near
from tests.learners import exploration, same, weights
from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.runs.checkpoints import read_tensors


def replayed_by(module):
    return module.learner.learn_model(module.replay.sample(64, 4))[0]


@pytest.fixture(scope="module")
def trained():
    module = exploration(explorer="random")
    for _ in range(300):
        module.learn()
    return module


def test_the_ensemble_is_given_the_action_taken_from_the_state(trained):
    batch, latent, embedding = replayed_by(trained)

    def error(action):
        return (trained.learner.model.ensemble(latent[1:-1], action) - embedding[2:]).square().mean()

    assert error(batch.action[2:]) < 0.25 * min(error(batch.action[1:-1]), error(0 * batch.action[2:]))


def test_no_reward_reaches_task_free_exploration(tmp_path):
    checkpoints = []
    for name, reward in (("paid", lambda x: 100 * x), ("nan", lambda x: math.nan)):
        run = wm.explore(lambda reward=reward: Slider(reward), out=tmp_path / name, preset="tiny", steps=1200)
        checkpoints.append(read_tensors(run.path / "checkpoints/latest.safetensors"))
    assert run.info()["updates"] > 20
    assert same(*checkpoints)


def test_the_ensemble_the_reward_head_and_the_actor_leave_the_model_alone():
    module = exploration(task_weight=1)
    encoded = replayed_by(module)
    before = weights(module.learner.model)
    module.learner.learn_ensemble(encoded)
    assert "reward/loss" in module.explorer.learn(encoded)
    changed = {name for name, value in weights(module.learner.model).items() if not torch.equal(value, before[name])}
    assert changed == {name for name in before if name.startswith("ensemble.")}


def test_the_actor_gets_a_gradient_from_disagreement_through_actions_and_states():
    explorer = exploration().explorer.planner
    imagined = explorer.imagine(torch.randn(1, 8, 40)).transitions
    head = explorer.actor.network.output.weight
    for part in (
        imagined._replace(state=imagined.state.detach()),
        imagined._replace(action=imagined.action.detach()),
    ):
        (gradient,) = torch.autograd.grad(explorer.streams[0].score(part).sum(), head, retain_graph=True)
        assert gradient.abs().sum() > 1e-4


def test_the_ensemble_reaches_targets_of_any_size():
    module = exploration(**{"train.ensemble_learning_rate": 0.02})
    encoded = replayed_by(module)
    encoded = encoded._replace(embedding=torch.full_like(encoded.embedding, -20))
    for _ in range(150):
        module.learner.learn_ensemble(encoded)
    assert module.learner.model.ensemble(encoded.latent, encoded.batch.action).mean().item() == pytest.approx(
        -20, abs=1
    )


def test_clipping_reaches_every_member_of_the_ensemble():
    module = exploration()
    encoded = replayed_by(module)
    module.learner.learn_ensemble(encoded._replace(embedding=encoded.embedding + 1e4))
    means = [state["mean"].flatten(1) for state in module.learner.ensemble_optimiser.state.values()]
    assert_close(torch.cat(means, 1).norm(dim=1), torch.full((5,), 0.1))  # a tenth of the first gradient


def test_an_imagined_rollout_feeds_its_own_states_back(monkeypatch):
    module = exploration()
    monkeypatch.setattr(torch, "randn", torch.zeros)
    start = torch.rand(1, 3, 40)
    imagined = module.explorer.planner.imagine(start).transitions
    assert torch.equal(imagined.state[:, 1:], imagined.next_state[:, :-1])
    assert_close(imagined.next_state[0], module.learner.model.imagine(start[0], imagined.action[0]))
    assert not torch.allclose(imagined.next_state[0, 0], imagined.next_state[0, -1])


def test_disagreement_falls_on_pure_noise_while_the_error_does_not():
    module = exploration(noise=30, explorer="random")
    for _ in range(300):
        module.learn()
    batch, latent, embedding = replayed_by(module)
    ensemble = module.learner.model.ensemble
    error = (ensemble(latent[:-1], batch.action[1:]) - embedding[1:]).square().mean().sqrt()
    assert ensemble.disagreement(latent[:-1], batch.action[1:]).mean() < 0.25 * error


def test_disagreement_is_higher_where_there_is_no_data(trained):
    batch, latent, _ = replayed_by(trained)
    model = trained.learner.model
    assert model.disagreement(latent, batch.action + 3).mean() > 2 * model.disagreement(latent, batch.action).mean()


def test_the_whole_loop_solves_rewards_of_any_scale_that_were_not_named_at_launch(slider):
    def tiny(observation, action, next_observation):
        return 1e-3 * (1 + near(-1)(observation, action, next_observation) / 3)

    def negative(observation, action, next_observation):
        return -1000 + 8 * near(1)(observation, action, next_observation)

    policies = slider.adapt([tiny, negative], adapt={"updates": 400, "reward_updates": 400})
    for name, goal in (("tiny", -1), ("negative", 1)):
        env, state = Slider(), None
        observation, _ = env.reset(seed=0)
        for _ in range(20):
            action, state = policies[name].act(observation, state)
            observation = env.step(action)[0]
        assert observation[0] == pytest.approx(goal, abs=0.25)


@pytest.mark.parametrize("terminates", [False, True])
def test_a_time_limit_is_not_a_termination(terminates, tmp_path):
    settings = {"steps": 1400, "explorer": "random", "collect.actions_per_update": 7}
    run = wm.explore(lambda: Echo(terminates), out=tmp_path / "run", preset="tiny", **settings)
    continues = run.model.continues(run.model.encode(next(run.episodes())))
    assert (continues > 0.5).tolist() == [True] * 7 + [not terminates]


def test_what_terminating_is_worth_and_that_the_head_gives_rewards_back_in_their_own_units():
    rewards, latent = torch.tensor([[-16.0, 0.0], [1.0, 3.0]]).double(), torch.randn(2, 40)
    endless = LatentDataset(latent, None, rewards, torch.zeros(2), None, None, 0)
    ending = endless._replace(terminal=torch.tensor([0.0, 1.0]))
    assert endless.offsets([False, False]).tolist() == [[-8], [2]]
    assert ending.offsets([False, False]).tolist() == [[-16], [0]]
    assert ending.offsets([True, True]).tolist() == [[0], [0]]
    head, states = RewardHead(exploration().agent.model, units=8, members=2), latent.expand(2, -1, -1)
    head.calibrate(rewards, ending.offsets([False, False]))
    for _ in range(150):
        head.fit(states, rewards)
    assert_close(head.predict(states), rewards.float(), atol=0.2, rtol=0)


def test_the_default_explorer_covers_more_than_random_actions(tmp_path, untracked):
    class Corridor(Slider):
        """Far longer than random actions wander."""

        observation_space = Box(-20, 20, (1,))

        def step(self, action):
            self.x, self.steps = self.x + 0.4 * float(action[0]), self.steps + 1
            return np.float32([self.x]), 0.0, False, self.steps == 50, {}

    def coverage(**explorer):
        settings = {"preset": "tiny", "steps": 3200, "collect": {"envs": 8, "actions_per_update": 16}}
        run = wm.explore(Corridor, out=tmp_path / str(len(explorer)), **settings, **explorer)
        return run.coverage(lambda observation: round(observation[0]))

    assert coverage() > 1.5 * coverage(explorer="random")
