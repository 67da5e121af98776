"""The fast path computes what eager float32 does, and could be captured whole."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from gymnasium.spaces import Discrete
from torch._inductor.exc import GPUTooOldForTriton, TritonMissing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.learners import exploration
from worldmodel.adaptation.dataset import LatentDataset, sample_indices
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.nn.compute import ComputeSettings, compiled, compute_context

OLD_GPU = SimpleNamespace(name="old", major=6, minor=1)
EAGER = {"device": "cpu", "precision": "float32", "compile": False, "threads": 1}


def one_update(**compute):
    """The metrics and gradients of an update, from the same weights and random numbers."""
    # Adam's first step magnifies rounding in tiny gradients, and later losses would inherit it.
    module = exploration(**{"train.learning_rate": 1e-9, "train.ensemble_learning_rate": 1e-9})
    with compute_context(ComputeSettings(**EAGER | compute), seed=0):
        metrics = module.update()
    return metrics, [
        torch.cat([weight.grad.flatten() for weight in each.state]) for each in module.configure_optimizers()
    ]


@pytest.mark.filterwarnings("error:Training runs uncompiled")
def test_compiled_steps_compute_what_eager_ones_do():
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_close(one_update(compile=True), one_update(), rtol=1e-3, atol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == 5  # each function once, and whole


@pytest.mark.filterwarnings("error:Training runs uncompiled")
def test_compiled_real_values_are_the_eager_ones():
    def update(compile):
        module = exploration()
        task = TaskPolicy(module.agent.model, replace(module.config.adapt, values="real"))
        rows = torch.randn(100, 40), None, torch.randn(1, 100), (torch.rand(100) < 0.1).float(), torch.arange(100) // 10
        with compute_context(ComputeSettings(**EAGER | {"compile": compile}), seed=0):
            metrics = task.policy_phase(lambda: (LatentDataset(*rows, None, 0), torch.ones(1, 100)), 1).prepare()()
        return metrics, [weight.grad for weight in task.policy.actor.parameters()]

    assert_close(update(True), update(False), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_is_close_to_float32(compile):
    metrics, gradients = one_update(precision="bfloat16", compile=compile)
    exact_metrics, exact_gradients = one_update()
    assert_close(metrics, exact_metrics, rtol=0.02, atol=1e-4)
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert 0 < (gradient - exact).norm() < 0.05 * exact.norm()


def trace(function):
    """Tensors with shapes and no values: reading one on the host, or a shape that depends on one, raises."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        graph = make_fx(lambda: function())().graph
    return {str(node.target) for node in graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"task_weight": 1},
        {"explorer": "disagreement,novelty,rnd"},
        {"explorer": "plan2explore"},
        {"action_space": Discrete(2)},
    ],
)
def test_the_whole_update_traces_as_one_graph_with_no_host_reads(settings):
    operations = trace(exploration(**settings).update)
    assert {"aten.randint.default", "aten._fused_adam_.tensor_lr", "aten._foreach_lerp_.Scalar"} <= operations
    assert not [name for name in operations if "local_scalar" in name or "nonzero" in name or "lift_fresh" in name]


def test_adapting_and_acting_trace_too():
    module = exploration()
    learner, latent = TaskPolicy(module.agent.model, module.config.adapt, members=3), torch.randn(100, 40)
    cumulative, state = torch.ones(3, 100).cumsum(1), module.agent.initial(2)

    def adapt():
        rows = sample_indices(cumulative, module.config.adapt.actor.starts)
        return learner.reward.fit(latent[rows], latent[rows, 0]), learner.policy.improve(
            latent[rows], 0 * latent[rows, 0]
        )

    assert "aten.bmm.default" in trace(adapt)
    real = TaskPolicy(module.agent.model, replace(module.config.adapt, values="real"), members=3)
    dataset = LatentDataset(latent, None, torch.ones(3, 100), torch.zeros(100), torch.arange(100) // 10, None, 0)
    assert "aten.bmm.default" in trace(real.policy_phase(lambda: (dataset, torch.ones(3, 100)), 1).prepare())
    assert "aten.tanh.default" in trace(lambda: module.agent.step(state, torch.zeros(2, 2), torch.ones(2), True))


def test_the_trace_would_catch_a_host_read():
    with pytest.raises(RuntimeError, match="_local_scalar_dense"):
        trace(lambda: torch.randn(3).sum().item())


def test_it_runs_with_no_compiler(tmp_path):
    script = """
import torch
from worldmodel.core.nn.compute import ComputeSettings, compute_context, compiled
with compute_context(ComputeSettings(device="cpu"), 0):
    print(compiled(lambda x: (x * x + 1).sum())(torch.ones(3, requires_grad=True)).item())
"""
    missing = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | missing, capture_output=True, text=True)
    assert result.stdout.strip() == "6.0"
    assert "runs uncompiled" in result.stderr


@pytest.mark.parametrize("failure", [lambda: TritonMissing(None), lambda: GPUTooOldForTriton(OLD_GPU, None)])
def test_it_runs_where_a_gpu_has_no_compiler(failure, monkeypatch):
    def fail(*_):
        raise failure()

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    with compute_context(ComputeSettings(device="cpu"), 0), pytest.warns(match="runs uncompiled"):
        assert compiled(lambda x: x + 1)(torch.ones(())) == 2


def test_compiling_leaves_the_environment_variables_as_they_were():
    before = dict(os.environ)
    with compute_context(ComputeSettings(device="cpu"), 0):
        assert "worldmodel" in os.environ["TORCHINDUCTOR_CACHE_DIR"]
    assert dict(os.environ) == before
