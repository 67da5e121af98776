"""The parts of an update give the same results in other processes as in this one."""

import sys
import threading
from functools import partial
from types import ModuleType

import pytest
import torch
from gymnasium.spaces import Box

import worldmodel as wm
from tasks.envs.recorder import Recorder
from tasks.spaces.observations import Spaces
from tests.integration.test_resume import SHORT, checkpoint, contents, crash, sigterm
from tests.learners import exploration, same, strike, weights
from worldmodel.core.nn import shared_memory
from worldmodel.core.nn.compute import ComputeSettings
from worldmodel.core.nn.copies import frozen_view
from worldmodel.core.nn.layers import Linear
from worldmodel.exploration.side_by_side import Job, SideBySide
from worldmodel.runs.config import Config

pytestmark = [pytest.mark.usefixtures("untracked"), pytest.mark.skipif(not shared_memory.POSSIBLE, reason="old torch")]


def draw(total, *_):
    return {"draw": total.add_(torch.rand(())).clone()}


def test_shared_tensors_keep_their_values_and_their_views(tmp_path):
    layer, flags = Linear(3, 2), torch.tensor([True, False, True])
    before, view = weights(layer), frozen_view(layer)
    (pickled,) = shared_memory.share([(layer, flags[1:], torch.zeros(0))], tmp_path / "file")
    other, last_flags, _ = shared_memory.attach(pickled, tmp_path / "file")
    assert same(weights(other), before)
    other.bias.data.add_(2)
    last_flags.logical_not_()
    assert (view.bias.tolist(), flags.tolist()) == ([[2, 2]], [True, True, False])


def test_nothing_is_shared_where_the_file_cannot_be_written(tmp_path):
    assert shared_memory.share([torch.ones(2)], tmp_path / "missing/file") == [None]


def test_the_explorers_learn_from_the_last_batch_in_the_model_that_the_last_update_left():
    module, seen = exploration(), []
    module.learners.jobs[1] = Job(lambda: seen.append(module._previous.latent.clone()) or {}, False)
    for _ in range(2):
        model, latent = weights(module.learner.model), module._newest.latent.clone()
        module.update()
        assert same(weights(module.agent.model), model)
        assert not same(weights(module.learner.model), model)
    assert seen[0].any()
    assert torch.equal(seen[1], latent)


def test_jobs_that_cannot_be_sent_stay_here_and_draw_the_same_numbers(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := ModuleType("only_here"))
    module.Kind = type("Kind", (), {"__module__": "only_here"})
    results, state = [], torch.get_rng_state()
    for processes in (0, 2):
        extras = (threading.Lock(), module.Kind(), None)
        side = SideBySide([Job(partial(draw, torch.zeros(()), x), True) for x in extras], torch.device("cpu"), 0, 0)
        with side.spread(processes, ComputeSettings(device="cpu", compile=False)):
            results.append([metrics["draw"].item() for _ in range(2) for metrics in side()])
            assert not side._workers
    assert results[0] == results[1]
    assert len(set(results[0])) == 6
    assert torch.equal(state, torch.get_rng_state())


def test_a_run_in_three_processes_is_the_run_in_one_and_resumes_in_any_number(tmp_path, monkeypatch):
    settings = SHORT | {"explorer": "disagreement,novelty"}
    alone = wm.explore("dmc/cartpole", out=tmp_path / "alone", **settings)
    answered, receive = set(), SideBySide._receive
    monkeypatch.setattr(SideBySide, "_receive", lambda side, index: answered.add(index) or receive(side, index))
    strike(monkeypatch, Recorder, "step", {110: crash, 200: sigterm})
    for stopped, learners in ((MemoryError, 2), (KeyboardInterrupt, 0)):
        with pytest.raises(stopped):
            wm.explore("dmc/cartpole", out=tmp_path / "run", compute={"learners": learners}, **settings)
    run = wm.explore("dmc/cartpole", out=tmp_path / "run", compute={"learners": 1}, **settings)
    assert answered == {0, 1}
    assert contents(run) == contents(alone)
    assert same(checkpoint(run), checkpoint(alone))
    assert run.metrics()[-1]["model/kl"] == alone.metrics()[-1]["model/kl"]


@pytest.mark.parametrize(
    ("cores", "settings", "jobs", "product_size", "expected"),
    [
        (1, {}, 2, 0, 0),
        (2, {}, 2, 0, 1),
        (2, {}, 4, 0, 2),
        (8, {}, 3, 10**7, 2),
        (2, {}, 2, 10**8, 0),
        (8, {"workers": 0}, 2, 0, 0),
        (1, {"learners": 5}, 2, 0, 1),
    ],
)
def test_how_many_processes_learn(cores, settings, jobs, product_size, expected, monkeypatch):
    monkeypatch.setattr("worldmodel.core.nn.compute.available_cores", lambda: cores)
    assert ComputeSettings(**settings).learning_processes(jobs, product_size) == expected


@pytest.mark.parametrize(("side", "starts", "expected"), [(32, 64, 2), (64, 64, 0), (64, 512, 2)])
def test_images_take_threads_only_where_the_model_is_most_of_the_work(side, starts, expected, monkeypatch):
    monkeypatch.setattr("worldmodel.core.nn.compute.available_cores", lambda: 2)
    spaces = Spaces(Box(0, 255, (side, side, 3), "uint8"), Box(-1, 1))
    config = Config().override({"learner": "imagination", "actor.starts": starts})
    assert config.learning_processes(spaces, jobs=3) == expected
