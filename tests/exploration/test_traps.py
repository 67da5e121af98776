"""Faults that published implementations of Plan2Explore have had."""

import math

import pytest
import torch
from torch.testing import assert_close

import worldmodel as wm
from planners.reward_head import RewardHead
from tests.environments import Echo, Slider, near
from tests.learners import exploration, same, weights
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
    gradients = module.learner.ensemble_optimiser._gradients
    assert_close(torch.cat([each.flatten(1) for each in gradients], 1).norm(dim=1), torch.ones(5))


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


def test_rewards_are_shifted_only_where_episodes_never_terminate():
    reward = RewardHead(exploration().agent.model, units=8)
    reward.calibrate(torch.tensor([[-16.0, 0.0]]), terminates=False)
    assert reward.offset.item() == -8
    reward.calibrate(torch.tensor([[-16.0, 0.0]]), terminates=True)
    assert reward.offset.item() == 0
    latent = torch.randn(1, 4, 40)
    assert reward(latent).isfinite().all()
