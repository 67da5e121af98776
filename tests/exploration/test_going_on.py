"""A run that starts from another, and one that is steered toward a reward."""

import signal
from functools import partial

import numpy as np
import pytest
import torch

import worldmodel as wm
from tests.environments import Slider
from tests.learners import same, strike
from worldmodel.core.replay_buffer import ReplayBuffer
from worldmodel.exploration import inheritance
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.checkpoints import read_tensors
from worldmodel.training.signals import Interrupted

pytestmark = pytest.mark.usefixtures("untracked")
QUICK = {"adapt": {"updates": 1, "reward_updates": 8}}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def right(physics):
    return physics.cart_position()


def test_it_begins_with_the_model_and_the_episodes_and_leaves_the_first_run_as_it_is(cartpole, tmp_path):
    before, first = files(cartpole), wm.load(cartpole)
    run = wm.explore("dmc/cartpole", out=tmp_path / "b", start_from=first, steps=160)
    assert files(cartpole) == before
    assert (run.info()["steps"], sum(each.steps for each in run.episodes())) == (160, 2160)
    assert np.array_equal(run.relabel(right)[0], first.relabel(right)[0])
    for new, old in zip(run.model.parameters(), first.model.parameters(), strict=True):
        assert torch.allclose(new, old, atol=0.02)
    assert run.adapt("swingup", **QUICK).label == "zero-shot"
    assert wm.explore("dmc/cartpole", out=tmp_path / "b", steps=320).info()["steps"] == 320


def test_a_changed_robot_gets_only_the_model(slider, tmp_path):
    class Slower(Slider):
        def step(self, action):
            return super().step(action / 2)

    run = wm.explore(Slower, out=tmp_path / "b", start_from=slider.path, steps=100)
    assert sum(each.steps for each in run.episodes()) == 100
    assert run.model.predict([[0.5]], [[0]])[0] == pytest.approx(0.5, abs=0.08)


def test_toward_steers_the_explorer_and_nothing_that_follows_is_called_zero_shot(slider, tmp_path):
    def mean_position(run):
        return np.mean([each.observations[-1, 0] for each in list(run.episodes())[-24:]])

    explore = partial(wm.explore, Slider, start_from=slider, steps=2400, explorer="disagreement", toward_weight=10)
    left, to_right = (explore(out=tmp_path / str(s), toward=lambda _, __, x, s=s: 500 + s * x[0]) for s in (-1, 1))
    assert mean_position(left) < -0.8 < 0.8 < mean_position(to_right)
    episode = list(left.episodes())[-1]
    assert episode.rewards == pytest.approx(episode.observations[1:, 0])  # the environment's own is still recorded
    later = wm.explore(Slider, out=tmp_path / "later", start_from=left, steps=40)
    summaries = [each.adapt("env", **QUICK).summary(None) for each in (left, later)]
    assert [(each["label"], each["zero_shot"]) for each in summaries] == [("steered", False)] * 2


def test_it_resumes_exactly_even_after_a_crash_while_copying(cartpole, tmp_path, monkeypatch):
    options = {"start_from": cartpole, "toward": right, "steps": 1600}
    whole = wm.explore("dmc/cartpole", out=tmp_path / "whole", **options)
    explore = partial(wm.explore, "dmc/cartpole", out=tmp_path / "run")
    strike(monkeypatch, inheritance, "write_tensors", {2: lambda: 1 / 0})
    strike(monkeypatch, Plan2Explore, "learn", {6: lambda: signal.raise_signal(signal.SIGINT)})
    with pytest.raises(ZeroDivisionError):
        explore(**options)
    with pytest.raises(wm.UserError, match="Give start_from again"):
        explore(toward=right)
    with pytest.raises(Interrupted):
        explore(**options)
    with pytest.raises(wm.UserError, match="toward is right"):
        explore()
    run = explore(toward=right)
    assert same(*(read_tensors(each.context.folder.checkpoint) for each in (run, whole)))


def test_what_cannot_go_on_is_refused_before_anything_is_written(cartpole, tmp_path):
    for message, (env, options) in {
        "other spaces": ("dmc/pendulum", {}),
        "model.units must stay 32": ("dmc/cartpole", {"model": {"units": 64}}),
        "takes a reward with no goal": ("dmc/cartpole", {"toward": lambda physics, goal: 0}),
        "here random does not": ("dmc/cartpole", {"toward": right, "explorer": "random"}),
        "no reward is given as toward": ("dmc/cartpole", {"toward_weight": 1}),
        "a new folder outside it": ("dmc/cartpole", {"out": cartpole}),
    }.items():
        with pytest.raises(wm.UserError, match=message):
            wm.explore(env, **{"out": tmp_path / "b", "start_from": cartpole} | options)
    assert not (tmp_path / "b").exists()


def test_relabelling_the_replay_reaches_back_only_as_far_as_the_ring(slider):
    replay, one = ReplayBuffer(6, slider.model.spaces, torch.device("cpu")), np.zeros((2, 1))
    replay.start({0: one[0], 1: one[0]})
    for _ in range(4):
        replay.add([0, 1], one, one, np.zeros(2), np.zeros(2))
    replay.relabel(1, np.array([1.0, 2, 3, 4]))
    assert replay._rows[:, 2].tolist() == [0, 3, 0, 4, 0, 2]
