"""Comparisons: in this process, in several, and on Ray."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

import worldmodel as wm
from tasks.envs.chain import Chain
from worldmodel.cli import main
from worldmodel.comparison import executors
from worldmodel.comparison.results import censored, interquartile_mean


def test_seeds_that_never_succeed_are_counted():
    assert interquartile_mean([1, 2, 4, 100]) == 3
    figures = censored([10, None, None, 20], [50] * 4)
    assert {"iqm": 35, "solved": 2, "seeds": 4, "lower_bound": True}.items() <= figures.items()


def test_compare_gives_its_figures_groups_its_runs_and_resumes(tmp_path, capsys):
    line = f"compare chain-24 --explorers optimistic,epsilon-greedy --seeds 2 --episodes 60 --jobs 1 --out {tmp_path}"
    assert main([*line.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    optimistic, epsilon = result["explorers"].values()
    assert None not in optimistic["first_success"]
    assert optimistic["coverage"] == [24, 24]
    assert epsilon["first_success"] == [None, None]
    assert not epsilon["audit"]["random_succeeds"]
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


@pytest.mark.usefixtures("untracked")
def test_a_setting_needs_an_effect_on_only_one_explorer(tmp_path):
    settings = {"seeds": 1, "jobs": 1, "steps": 30, "preset": "tiny", "tabular.epsilon": 0.5}
    wm.compare("chain-4", explorers="random,epsilon-greedy", out=tmp_path / "a", **settings)
    assert wm.load(tmp_path / "a/chain-4-epsilon-greedy-0").config.tabular.epsilon == 0.5
    with pytest.raises(wm.UserError, match="no effect"):
        wm.compare("chain-4", explorers="random,dqn", out=tmp_path / "b", **settings)


@pytest.mark.parametrize("name", ["comparison.json", "chain-4-coverage.png"])
def test_a_file_of_the_users_is_not_written_over(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(wm.UserError, match=name):
        wm.compare("chain-4", explorers="random", out=tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_every_job_for_ray_has_the_preset_and_the_kind_of_device_of_the_caller(tmp_path, monkeypatch):
    def on_ray(jobs, address, gpus):
        assert {(job.preset, job.settings["compute.device"]) for job in jobs} == {("cpu", "cpu")}
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(executors, "on_ray", on_ray)
    with pytest.raises(KeyboardInterrupt):
        wm.compare("chain-4", explorers="random", seeds=2, ray="unused", out=tmp_path)


def test_local_jobs_are_spread_over_the_visible_gpus(monkeypatch):
    class Worker:
        def __init__(self, payload, variables):
            self.gpu = variables["CUDA_VISIBLE_DEVICES"]

        def receive(self):
            return self.gpu

        send = close = lambda *_: None

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(executors, "Process", Worker)
    monkeypatch.setattr(executors, "ready", lambda busy, timeout: list(busy))
    assert dict(executors.in_processes([None] * 4, 4, on_gpu=True)) == {0: "5", 1: "7", 2: "5", 3: "7"}


def test_runs_that_exist_are_compared_without_exploring(tmp_path, capsys):
    cases = {"a": ("optimistic", 0), "b": ("optimistic", 1), "c": ("epsilon-greedy", 0)}
    runs = [wm.explore("chain-24", out=tmp_path / k, explorer=e, seed=s, episodes=60) for k, (e, s) in cases.items()]
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/checkpoints/*")}
    line = ["compare", *(str(run.path) for run in runs), "--out", str(tmp_path / "together")]
    assert main([*line, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["explorers"]
    assert found["optimistic"]["coverage"] == [24, 24]
    assert (found["epsilon-greedy"]["first_success"], found["epsilon-greedy"]["runs"]) == ([None], [line[3]])
    assert main(line) == 0
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/checkpoints/*")}
    with pytest.raises(wm.UserError, match="steps would have no effect"):
        wm.compare(runs, out=tmp_path / "together", steps=100)
