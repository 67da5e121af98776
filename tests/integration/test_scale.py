"""Several processes: DDP, comparisons, and Ray."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import worldmodel as wm
from tasks.envs.chain import Chain
from tests.learners import same
from worldmodel.cli import main
from worldmodel.comparison.statistics import censored, interquartile_mean
from worldmodel.exploration import distributed
from worldmodel.runs.checkpoints import read_tensors

SPY = """
import os, signal, torch, worldmodel as wm
from tasks.envs.dmc import SuiteEnv

class Spied(SuiteEnv):
    steps = 0

    def step(self, action):
        Spied.steps += 1
        if os.environ["LOCAL_RANK"] == "1" and Spied.steps == int(os.environ.get("STOP_AT", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)

def make():
    from worldmodel.exploration.plan2explore import Exploration
    if "LOCAL_RANK" in os.environ:
        Exploration.on_fit_end = lambda module: torch.save(module.state_dict(), f"rank{module.team.rank}.pt")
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


def test_seeds_that_never_succeed_are_counted():
    assert interquartile_mean([1, 2, 4, 100]) == 3
    figures = censored([10, None, None, 20], [50] * 4)
    assert (figures["iqm"], figures["solved"], figures["seeds"], figures["lower_bound"]) == (35, 2, 4, True)


def test_compare_gives_its_figures_groups_its_runs_and_resumes(tmp_path, capsys):
    line = f"compare chain-24 --explorers optimistic,epsilon-greedy --seeds 2 --episodes 60 --jobs 1 --out {tmp_path}"
    assert main([*line.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    optimistic, epsilon = result["explorers"].values()
    assert (all(optimistic["first_success"]), optimistic["coverage"]) == (True, [24, 24])
    assert (epsilon["first_success"], epsilon["audit"]["random_succeeds"]) == ([None, None], False)
    assert all(Path(figure).read_bytes().startswith(b"\x89PNG") for figure in result["figures"])
    client, group = MlflowClient(), result["mlflow"]["run_id"]
    assert (
        len(client.search_runs([client.get_run(group).info.experiment_id], f"tags.mlflow.parentRunId = '{group}'")) == 4
    )
    assert "comparison.json" in [artifact.path for artifact in client.list_artifacts(group)]

    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/checkpoints/*")}
    assert main(line.split()) == 0
    assert "0 of 2" in capsys.readouterr().out
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/checkpoints/*")}


def test_compare_keeps_several_environments_apart_and_draws_them_together(tmp_path):
    found = wm.compare(["chain-4", "chain-12"], explorers="optimistic", seeds=1, episodes=40, jobs=1, out=tmp_path)
    short, long = (each["explorers"]["optimistic"] for each in found.results["environments"].values())
    assert (short["coverage"], long["coverage"]) == ([4], [12])
    assert Path(found.results["figures"][-1]) == tmp_path / "first-success.png"
    assert found._repr_html_().count("<img") == 5


def test_compare_adapts_each_run_and_takes_ones_own_grid(tmp_path):
    found = wm.compare(
        "chain-4",
        explorers=["count"],
        seeds=1,
        steps=300,
        preset="tiny",
        reward="env",
        coverage=lambda state: state // 2,
        out=tmp_path,
    )
    count = found.explorers["count"]
    assert (count["coverage"], count["label"], len(count["rewards"]["env"])) == ([2], "zero-shot", 1)
    assert count["audit"]["random_succeeds"]
    assert "adapted: env" in found._repr_html_()


def dies_once(mark):
    class Fatal(Chain):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 1500 and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    return Fatal


@pytest.fixture
def cluster(monkeypatch):
    import ray

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    context = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
    yield context.address_info["address"]
    ray.shutdown()


@pytest.mark.parametrize("where", ["processes", "ray"])
def test_a_sweep_completes_with_a_worker_killed(where, tmp_path, request):
    settings = {"explorers": "count", "seeds": 2, "steps": 2500, "save.every": 500}
    pool = {"ray": request.getfixturevalue("cluster")} if where == "ray" else {"jobs": 2}
    found = wm.compare(dies_once(tmp_path / "killed"), out=tmp_path / "sweep", **settings | pool)
    assert (tmp_path / "killed").exists()
    assert found.explorers == wm.compare("chain-20", out=tmp_path / "calm", jobs=1, **settings).explorers
