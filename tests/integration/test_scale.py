"""One model trained by several ranks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import worldmodel as wm
from tests.learners import same
from worldmodel.exploration import distributed
from worldmodel.runs.checkpoints import read_tensors

SPY = """
import os, signal, torch, worldmodel as wm
from tasks.envs.dmc import SuiteEnv

class Spied(SuiteEnv):
    steps = 0

    def step(self, action):
        Spied.steps += 1
        if os.environ.get("LOCAL_RANK") == "1" and Spied.steps == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)

def make():
    from worldmodel.exploration.plan2explore import Plan2Explore
    if "LOCAL_RANK" in os.environ:
        Plan2Explore.on_fit_end = lambda module: torch.save(module.state_dict(), f"rank{module.dist.rank}.pt")
    return Spied("cartpole", "swingup")
"""


def test_two_ranks_keep_equal_weights_collect_their_own_episodes_and_resume_as_two_nodes_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spy.py").write_text(SPY)
    settings = {
        "preset": "tiny",
        "steps": 2400,
        "collect.episode_limit": 200,
        "collect.actions_per_update": 10,
        "compute.device": "cpu",
        "compute.workers": 0,
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("STOP_AT", "700")
        wm.explore("spy.py:make", out="run", devices=2, **settings)
    assert wm.load("run").info()["steps"] == 1408
    run = wm.explore("spy.py:make", out="run", devices=2, **settings)
    assert same(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)))
    episodes = list(run.episodes())
    assert {episode.env_index for episode in episodes} == {0, 1, 2, 3}
    assert len({episode.unit_actions.tobytes() for episode in episodes}) == len(episodes) == 12
    assert MlflowClient().get_run(run.info()["mlflow"]["run_id"]).data.metrics["updates"] == run.info()["updates"] > 20

    command = [sys.executable, "-m", "worldmodel", "explore", "spy.py:make", "--out=nodes", "--nodes=2"]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(distributed._free_port())}

    def node(rank):
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return subprocess.run([*command, *flags], env=shared | {"NODE_RANK": rank}, timeout=300).returncode

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(node, "01")) == [0, 0]
    assert same(*(read_tensors(Path(name, "checkpoints/latest.safetensors")) for name in ("run", "nodes")))
