"""The diagnostics, and the explorers that need no world model."""

from itertools import islice

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import worldmodel as wm
from planners.model_free.dqn import Dqn, DqnSettings
from planners.model_free.q_network import NoisyLinear
from planners.model_free.replay import BalancedBuffer
from planners.model_free.tabular import TabularQ, TabularSettings
from planners.objectives.features import Features
from planners.objectives.rnd import Rnd
from tasks.envs.chain import Chain
from tasks.envs.recorder import Recorder, StepResult
from tasks.envs.registry import spaces_of
from tasks.envs.tv_maze import GOAL, TV, TvMaze
from worldmodel.evaluation.exploration_stats import exploration_stats


@pytest.fixture
def explore(tmp_path):
    def run(env, explorer, **settings):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        return wm.explore(env, out=out, explorer=explorer, preset="cpu", **settings)

    return run


def first_success(run):
    return exploration_stats(run.context).first_success


@pytest.mark.parametrize(
    ("name", "options"),
    [("Chain", {"step_back": True}), ("TrapChain", {}), ("TvMaze", {}), ("TvMaze", {"channels": None})],
)
def test_the_diagnostics_pass_gymnasiums_checker(name, options):
    env = gymnasium.make(f"worldmodel/{name}-v0", **options).unwrapped
    check_env(env)
    assert env.observation_space.contains(env.reset()[0])


def test_no_constant_action_solves_the_chain_and_a_wrong_one_returns_to_the_start():
    env, way = Chain(12), []
    for state in range(11):
        arrivals = [(env.restore([state, 0]), env.step(action)[0])[1] for action in (0, 1)]
        assert sorted(arrivals) == [0, state + 1]
        way.append(int(np.argmax(arrivals)))
    env.reset()
    assert [env.step(action)[1:3] for action in way] == [(0, False)] * 10 + [(1, True)]
    assert set(way) == {0, 1}


def test_the_tv_shows_only_at_its_square_and_the_goal_is_far():
    for channels, distinct in ((3, 3), (None, 40)):
        env = TvMaze(channels)
        assert not env.reset(seed=0)[0]["screen"].any()
        env.restore([*TV, 0, 0])
        assert len({env.step(4)[0]["screen"].tobytes() for _ in range(40)}) == distinct
    reached, steps = {(0, 0)}, 0
    while GOAL not in reached:
        moves = [(env.restore([*cell, 0, 0]), env.step(action))[1] for cell in reached for action in range(4)]
        reached, steps = reached | {move[4]["coverage_cell"] for move in moves}, steps + 1
    assert 30 < steps < 60


def test_the_tabular_update_by_hand():
    planner, states = TabularQ(spaces_of(Chain(3)), TabularSettings(initial_value=2), 1, 1), np.eye(3)
    planner.watch(states[0], np.eye(2)[1], StepResult(states[1], 1, False, 1, (), None), None)
    planner.watch(states[1], np.eye(2)[0], StepResult(states[2], 1, True, 1, (), None), None)
    assert planner.row(states[0])[0] == pytest.approx([2, 2 + 0.2 * (1 + 0.5 / 2**0.5 + 1.98 - 2)])
    assert planner.row(states[1])[0] == pytest.approx([2 + 0.2 * (1 + 0.5 / 2**0.5 - 2), 2])


def test_counts_and_optimism_solve_a_chain_that_epsilon_greedy_does_not(explore):
    runs = [
        explore("chain-24", name, episodes=1500, stop_at_success=True)
        for name in ("optimistic", "count", "epsilon-greedy")
    ]
    optimistic, count, epsilon = map(first_success, runs)
    assert optimistic < 60 < count
    assert epsilon is None
    assert [run.info()["episodes"] for run in runs] == [optimistic, count, 1500]
    assert [run.config.task_weight for run in runs] == [1, 0, 1]


def test_dqn_learns_a_short_chain(explore):
    lengths = [len(episode) for episode in explore("chain-5", "dqn", episodes=200).episodes()]
    assert np.mean(lengths[-50:]) < 6  # four steps are the fewest, and random actions mostly take all twenty


@pytest.mark.parametrize("explorer", ["bootstrapped-dqn", "rnd"])
def test_deep_exploration(explore, explorer):
    assert first_success(explore("chain-16", explorer, episodes=400, stop_at_success=True))


def test_a_plain_dqn_gets_that_deep_only_by_luck(explore):
    runs = (explore("chain-16", "dqn", episodes=400, stop_at_success=True, seed=seed) for seed in range(3))
    failures = (run for run in runs if not first_success(run))
    assert len(list(islice(failures, 2))) == 2  # the third seed runs only if it can decide


def test_bootstrapped_heads_have_their_own_priors_and_data_and_one_acts_for_an_episode():
    planner = Dqn(Features(spaces_of(Chain(30))), DqnSettings(heads=10, prior=3, epsilon=0), 1)
    states, prior, policies = np.eye(30), planner.network.prior[0].weight.clone(), set()
    for seed in range(40):
        planner.begin(seed)
        first, again = (tuple(planner.act(state).argmax() for state in states) for _ in range(2))
        assert first == again
        policies.add(first)
    assert 8 <= len(policies) <= 10
    for _ in range(200):
        planner.watch(states[0], np.eye(2)[0], StepResult(states[1], 0, False, 1, (), None), None)
    assert planner.buffer.rows[:200, -10:].mean().item() == pytest.approx(0.5, abs=0.05)
    assert planner.updates > 5
    assert torch.equal(planner.network.prior[0].weight, prior)


def test_a_balanced_memory_draws_rare_actions_as_often_as_common_ones_and_keeps_their_outcomes_odds():
    memory = BalancedBuffer(41, 2, key_width=1)
    for key, outcome in [(0, 5)] * 30 + [(0, 9)] + [(1, 0), (1, 0), (1, 0), (1, 1)] * 10:  # the first 30 are dropped
        memory.add(torch.tensor([key, outcome], dtype=torch.float32))
    outcomes = memory.sample(20_000)[:, 1]
    shares = [(outcomes == value).float().mean().item() for value in (9, 0, 1, 5)]
    assert shares == pytest.approx([1 / 2, 3 / 8, 1 / 8, 0], abs=0.015)


def test_noisy_weights_are_factorised_learned_and_drawn_once_an_episode():
    layer = NoisyLinear(5, 4)
    clean = (layer(torch.eye(5)) - layer(torch.zeros(1, 5))).detach()
    layer.redraw()
    noise = layer(torch.eye(5)) - layer(torch.zeros(1, 5)) - clean
    assert torch.linalg.matrix_rank(noise, atol=1e-5) == 1
    assert torch.autograd.grad(noise.square().sum(), layer.weight_deviation)[0].all()

    planner, policies = Dqn(Features(spaces_of(Chain(30))), DqnSettings(noisy=True, epsilon=0), 1), []
    for seed in range(8):
        planner.begin(seed)
        policies += [tuple(planner.act(state).argmax() for state in np.eye(30)) for _ in range(2)]
    assert policies[::2] == policies[1::2]
    assert len(set(policies)) > 2


def test_rnds_value_head_runs_on_past_the_end_and_the_tasks_does_not():
    class Constant(Rnd):
        def score(self, transitions):
            return 0 * super().score(transitions) + 1

    features, states = Features(spaces_of(Chain(2))), np.eye(2)
    planner = Dqn(
        features, DqnSettings(actions_per_update=1, batch=16, bonus_discount=0.5), 1, Constant(features.sizes)
    )
    planner.begin(0)
    for step in range(300):
        planner.watch(states[0], np.eye(2)[step % 2], StepResult(states[1], 3, True, 1, (), None), None)
    assert planner.network(torch.eye(2)[:1])[0, 0, :, 0].tolist() == pytest.approx([3, 1], abs=0.1)


def test_go_explore_returns_by_restoring_or_by_policy_and_the_policy_costs_steps(explore):
    runs = [
        explore("trap-chain-14", name, steps=30_000, stop_at_success=True)
        for name in ("go-explore", "go-explore-policy")
    ]
    restoring, walking = (exploration_stats(run.context).steps_to_success for run in runs)
    assert restoring < walking
    assert max(map(len, runs[0].episodes())) == 10
    assert all(episode.observations[0] == 0 for episode in runs[1].episodes())


@pytest.mark.parametrize("seed", [0, 3])
def test_go_explore_robustifies_its_best_trajectory_as_soon_as_it_has_one(explore, seed):
    episodes = list(explore("trap-chain-10", "go-explore", episodes=160, task_weight=1, seed=seed).episodes())
    found = next(number for number, episode in enumerate(episodes) if episode.terminated)
    imitated = [episodes[number] for number in range(19, 160, 20) if number > found]
    assert {(each.restored, each.terminated, len(each)) for each in imitated} == {(False, True, 9)}


def test_go_explore_restores_dm_control_and_a_model_is_fitted_to_its_episodes(tmp_path):
    run = wm.explore("dmc/reacher", out=tmp_path / "run", preset="tiny", steps=600, explorer="go-explore")
    episodes = list(run.episodes())
    reached = {row.tobytes() for episode in episodes for row in episode.flat_observations[1:]}
    assert all(episode.restored and episode.flat_observations[0].tobytes() in reached for episode in episodes[1:])
    np.testing.assert_array_equal(
        np.concatenate(run.relabel("easy")), np.concatenate([each.rewards for each in episodes])
    )
    assert run.adapt("easy").label == "zero-shot"


def test_a_tabular_run_is_adapted_to_a_new_reward_with_no_step(tmp_path, monkeypatch):
    settings = {"adapt": {"updates": 200, "reward_updates": 250}, "env_kwargs": {"step_back": True}}
    run = wm.explore("chain-6", out=tmp_path / "run", preset="tiny", steps=3000, explorer="count", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "step", None)
        policy = run.adapt(lambda before, action, after: float(after == 3))
    assert policy.evaluate(2).mean == 11  # there in three steps, and then back on every second
