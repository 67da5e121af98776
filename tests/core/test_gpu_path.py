"""The GPU's path. These run on a real GPU where there is one, and otherwise on a simulated one."""

import gc
import signal
import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

import worldmodel as wm
from tests.conftest import ARM
from tests.environments import Dot, Slider, near
from tests.learners import exploration, same, strike, weights
from tests.simulated_gpu import simulated_gpu
from worldmodel.core.nn import compute, scan
from worldmodel.core.nn.checked import CheckedStep
from worldmodel.core.nn.compute import ComputeSettings, compute_context
from worldmodel.core.nn.cuda_graph import CudaGraph, outside_graph
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.checkpoints import read_tensors
from worldmodel.training.signals import Interrupted

REAL = torch.cuda.is_available()
needs_real = pytest.mark.skipif(not REAL, reason="needs a GPU")
pytestmark = [pytest.mark.filterwarnings("error:Training runs"), pytest.mark.usefixtures("untracked")]


@pytest.fixture
def gpu(monkeypatch):
    if REAL:
        yield torch.device("cuda", 0)
    else:
        with simulated_gpu(monkeypatch):
            yield torch.device("cuda", 0)


def trained(path="captured", updates=6, **settings):
    """The weights after some updates, and how far each path that was tried lay from the one before."""
    with compute_context(ComputeSettings(device="cuda", precision="float32", compile=path == "compiled"), seed=0):
        module = exploration("cuda", **settings)
        checked = module.checked_update
        if path == "eager":
            module.checked_update = module.update
        for _ in range(updates):
            module.learn()
        return {name: each.cpu() for name, each in weights(module).items()}, checked.differences


@pytest.mark.parametrize("explorer", ["disagreement", "disagreement-novelty"])
def test_a_captured_update_equals_an_eager_one(gpu, explorer):
    captured, differences = trained(explorer=explorer)
    assert differences["captured"] < 1e-3
    assert not same(captured, trained(updates=1, explorer=explorer)[0])
    assert_close(captured, trained("eager", explorer=explorer)[0], rtol=1e-3, atol=1e-4)


def failing(*_, **__):
    raise RuntimeError("an injected fault")


def wrong_compiler(function, **_):
    return lambda *given: torch.utils._pytree.tree_map(torch.neg, function(*given))


@pytest.mark.parametrize(("compiler", "reason"), [(lambda *_, **__: failing, "injected"), (wrong_compiler, "differed")])
def test_after_a_fault_in_compiling_the_result_is_the_eager_one(gpu, monkeypatch, compiler, reason):
    monkeypatch.setattr(compute, "_compiled_graph", compiler)
    monkeypatch.setattr(scan, "compute", type("Eager", (), {"compiles": lambda: False}))
    with pytest.warns(match=f"runs uncompiled.*{reason}") as said:
        result, differences = trained("compiled")
    assert len([each for each in said if "Training runs" in str(each.message)]) == 1
    assert "captured" in differences
    assert_close(result, trained("eager")[0], rtol=1e-3, atol=1e-4)


def test_after_a_fault_in_capturing_the_result_is_the_eager_one(gpu, monkeypatch):
    update = Plan2Explore.update

    def reads_on_the_host(module):
        metrics = update(module)
        metrics["model/kl"].item()
        return metrics

    monkeypatch.setattr(Plan2Explore, "update", reads_on_the_host)
    with pytest.warns(match="without CUDA graphs"):
        result = trained()[0]
    assert_close(result, trained("eager")[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("factor", [1.5, float("nan")])
def test_after_a_wrong_replay_the_result_is_the_eager_one(gpu, monkeypatch, factor):
    replay = CudaGraph.__call__

    def wrong(graph):
        return {name: value * factor for name, value in replay(graph).items()}

    monkeypatch.setattr(CudaGraph, "__call__", wrong)
    with pytest.warns(match="without CUDA graphs.*differed"):
        result = trained()[0]
    assert_close(result, trained("eager")[0], rtol=1e-3, atol=1e-4)


def test_a_graph_that_repeats_a_stale_value_is_given_up_and_that_is_said_once(gpu):
    def add():
        total.add_(1 if torch.cuda.is_current_stream_capturing() else total + 1)

    with compute_context(ComputeSettings(compile=False), 0), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            total, step = torch.zeros(300, device=gpu), CheckedStep(add, gpu)
            for _ in range(3):
                step()
            assert total.tolist() == [7] * 300
    assert len([each for each in said if "CUDA graphs" in str(each.message)]) == 1


def test_host_work_follows_each_replay_but_no_trial_and_no_garbage_is_collected_in_a_capture(gpu):
    total, events = torch.zeros(1, device=gpu), []

    def update():
        assert gc.isenabled() != torch.cuda.is_current_stream_capturing()
        total.add_(1)
        outside_graph(lambda: events.append(total.item()))

    with compute_context(ComputeSettings(compile=False), 0):
        step = CheckedStep(update, gpu)
        step()
        step()
    assert events == [1, 2]
    assert step.differences == {"captured": 0}
    assert gc.isenabled()


def test_devices_cannot_be_mixed(gpu):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=gpu) + torch.ones(2)


def test_a_servo_arm_is_explored_and_given_goals(gpu, tmp_path):
    options = {"steps": 800, "collect": {"envs": 4, "prefill": 400}, "env_kwargs": {"episode_steps": 40}}
    run = wm.explore(ARM, out=tmp_path / "run", preset="tiny", **options)
    few = {"updates": 3, "reward_updates": 8}
    policy = run.adapt(lambda physics, goal: -abs(physics.data.qpos[0] - goal), goals=Box(-1, 1, (1,)), adapt=few)
    assert np.isfinite([policy.evaluate(2).mean, policy.forecast.expected_return]).all()


def test_images_are_explored_and_adapted_to(gpu, tmp_path):
    run = wm.explore(Dot, out=tmp_path / "run", preset="tiny", steps=200, collect={"prefill": 120})
    policy = run.adapt("env", adapt={"updates": 3, "reward_updates": 8})
    assert np.isfinite([policy.evaluate(2).mean, policy.forecast.expected_return]).all()


def test_exploring_resumes_exactly_and_every_kind_of_policy_is_trained_and_acts(gpu, tmp_path, monkeypatch):
    options = {"preset": "tiny", "steps": 1600, "collect": {"envs": 8, "prefill": 800, "episode_limit": 80}}
    whole = wm.explore("dmc/cartpole", out=tmp_path / "whole", **options)
    strike(monkeypatch, Plan2Explore, "learn", {7: lambda: signal.raise_signal(signal.SIGINT)})
    with pytest.raises(Interrupted):
        wm.explore("dmc/cartpole", out=tmp_path / "run", **options)
    run = wm.explore("dmc/cartpole", out=tmp_path / "run", **options)
    assert_close(*(read_tensors(each.context.folder.checkpoint) for each in (run, whole)), rtol=1e-3, atol=1e-4)

    few = {"updates": 3, "reward_updates": 8, "shot_updates": 1}
    goals = {"goals": Box(-1, 1, (1,)), "avoid": lambda physics: physics.cart_position() > 0}
    policies = [
        run.adapt("swingup", adapt=few | {"values": "imagined"}, planner="mpc"),
        run.adapt("swingup", adapt=few | {"values": "real"}, shots=2),
        run.adapt(lambda physics, goal: -abs(physics.cart_position() - goal), **goals, planner="mpc", adapt=few),
    ]
    for policy in policies:
        assert np.isfinite([policy.evaluate(2).mean, policy.forecast.expected_return]).all()


@needs_real
def test_an_update_never_waits_for_the_gpu():
    module = exploration("cuda", explorer="disagreement-novelty")
    module.update()
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = module.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for value in metrics.values())


@needs_real
def test_the_compiled_and_captured_path_learns(tmp_path):
    fast = {"device": "cuda", "compile": True}
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", collect={"actions_per_update": 8}, compute=fast)
    assert run.adapt(near(1), adapt={"updates": 150, "reward_updates": 200}, compute=fast).evaluate().mean > -6
