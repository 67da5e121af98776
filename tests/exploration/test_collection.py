import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodel as wm
from tasks.envs import registry
from tasks.spaces.observations import Spaces
from tests.environments import Echo, Slider
from tests.learners import same
from worldmodel.core.replay_buffer import NO_ROW, Batch, ReplayBuffer
from worldmodel.runs.checkpoints import read_tensors


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(capacity=st.integers(2, 60), streams=st.integers(1, 4), rounds=st.integers(1, 50), length=st.integers(2, 9))
def test_every_sampled_transition_happened_also_across_resets_and_wrapping(capacity, streams, rounds, length):
    replay, random = (
        ReplayBuffer(capacity, Spaces(Box(0, 1, (3,)), Box(0, 1)), torch.device("cpu")),
        np.random.default_rng(0),
    )
    counts, indices = np.zeros(streams), list(range(streams))
    replay.start({i: np.array([i, 0, 0]) for i in indices})
    for _ in range(rounds):
        counts += 1
        action, ended = random.random((streams, 1)), random.random(streams) < 0.2
        replay.add(indices, np.column_stack([indices, counts, action]), action, counts, ended)
        counts[ended] = 0
        replay.start({i: np.array([i, 0, 0]) for i in indices if ended[i]})
    ends = torch.full((50,), NO_ROW)
    batch = Batch(*map(torch.cat, zip(*(replay.sample(50, length, ends, 0.8) for _ in range(4)), strict=True)))
    follows = batch.first[1:] == 0
    before, after = batch.observation[:-1][follows], batch.observation[1:][follows]
    assert batch.first[0].all()
    assert torch.equal(after[:, 0], before[:, 0])
    assert torch.equal(after[:, 1], before[:, 1] + 1)
    assert torch.equal(after[:, 2], batch.action[1:][follows][:, 0])
    assert not batch.terminal[:-1][follows].any()


@pytest.mark.parametrize("carried", [0, 0.7, 1])
def test_sequences_are_carried_on_as_often_as_asked_and_never_past_the_newest_row(carried):
    replay = ReplayBuffer(4000, Spaces(Box(0, 1), Box(0, 1)), torch.device("cpu"))
    replay.start({0: np.zeros(1)})
    replay.add([0] * 999, np.arange(1, 1000)[:, None], *np.zeros((3, 999)))
    ends = torch.tensor([100] * 1000 + [995, 996, 999, 3000])
    batch = replay.sample(len(ends), 4, ends, carried)
    goes_on = batch.first[0] == 0
    assert goes_on[:1000].float().mean() == pytest.approx(carried, abs=0.05)
    assert (batch.observation[:, :1000, 0].T[goes_on[:1000]] == torch.tensor([101, 102, 103, 104])).all()
    assert carried < 1 or goes_on[1000:].tolist() == [True, False, False, False]


@pytest.mark.parametrize("repeat", [1, 2, 3])
def test_steps_are_calls_of_the_simulator(repeat, tmp_path):
    calls = []

    def counted():
        return gymnasium.wrappers.TransformReward(Echo(), lambda reward: calls.append(1) or reward)

    run = wm.explore(counted, out=tmp_path / "run", preset="tiny", steps=601, action_repeat=repeat)
    episodes = list(run.episodes())
    assert run.info()["steps"] == len(calls) == sum(episode.rewards.sum() for episode in episodes)
    assert 601 <= len(calls) < 601 + repeat
    for episode in episodes:
        np.testing.assert_array_equal(episode.observations[1:, 1:], episode.actions)


def test_both_ends_of_the_action_range_are_reached():
    spaces = registry.spaces_of(Echo())
    assert [spaces.actions.to_environment(np.full(2, end)).tolist() for end in (-1, 1)] == [[0, -5], [800, 5]]
    assert Spaces.from_description(spaces.describe()) == spaces


def test_workers_change_nothing(tmp_path):
    runs = [
        wm.explore(
            lambda: Slider(), out=tmp_path / str(workers), preset="tiny", steps=800, compute={"workers": workers}
        )
        for workers in (0, 2)
    ]
    assert same(*(read_tensors(run.path / "checkpoints/latest.safetensors") for run in runs))


def test_seeds_share_no_environments(tmp_path):
    runs = [wm.explore(Slider, out=tmp_path / str(seed), preset="tiny", steps=200, seed=seed) for seed in (0, 1)]
    assert len({episode.observations[0, 0] for run in runs for episode in run.episodes()}) == 20
