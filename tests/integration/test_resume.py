"""Stopping, at any moment and in any way, and going on."""

import errno
import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from mlflow import MlflowClient

import worldmodel as wm
from tasks.envs.recorder import Recorder
from tests.environments import Slider, near
from tests.learners import same, strike
from worldmodel.core.nn.soap import Soap
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.checkpoints import read_tensors
from worldmodel.runs.folder import RunFolder

# Episodes end, and the replay wraps, several times.
SHORT = {"preset": "tiny", "steps": 1200, "save.every": 250, "collect.episode_limit": 130, "collect.capacity": 200}
SHORT |= {"collect.prefill": 200, "collect.actions_per_update": 10, "collect.envs": 3}


def checkpoint(run):
    return read_tensors(run.path / "checkpoints/latest.safetensors")


def contents(run):
    return [
        (each.step_observations.tobytes(), each.unit_actions.tobytes(), each.clock.tobytes()) for each in run.episodes()
    ]


def logged_steps(run):
    return sorted(point.step for point in MlflowClient().get_metric_history(run.info()["mlflow"]["run_id"], "updates"))


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("dmc/reacher", {"explorer": "disagreement,rnd"}),
        ("dmc/cartpole", {"explorer": "simhash", "noise": 2, "action_repeat": 2}),
        ("tv-maze-noise", {"explorer": "reachability"}),
        ("chain-9", {"explorer": "noisy-nets"}),
        ("chain-9", {"explorer": "count"}),
        ("trap-chain-9", {"explorer": "go-explore-policy", "task_weight": 1}),
    ],
)
def test_a_run_resumed_three_times_is_the_unbroken_one(env, settings, tmp_path, monkeypatch):
    model_free = not env.startswith("dmc/")
    unused = ("collect.capacity", "collect.prefill", "collect.actions_per_update", "collect.envs") * model_free
    settings = {name: value for name, value in SHORT.items() if name not in unused} | settings
    unbroken = wm.explore(env, out=tmp_path / "unbroken", **settings)
    strike(monkeypatch, Recorder, "step", {160: sigterm, 340: crash, 480: sigterm})
    for stopped in (KeyboardInterrupt, MemoryError, KeyboardInterrupt):
        with pytest.raises(stopped):
            wm.explore(env, out=tmp_path / "run", **settings)
    run = wm.explore(env, out=tmp_path / "run", **settings)
    assert contents(run) == contents(unbroken)
    assert same(checkpoint(run), checkpoint(unbroken))
    assert logged_steps(run) == sorted({row["steps"] for row in run.metrics()})


def test_reports_and_evaluations_in_between_change_nothing(tmp_path):
    runs = [wm.explore("chain-9", out=tmp_path / name, **SHORT | {"steps": 600}) for name in "ab"]
    runs[0].adapt("env").evaluate(2)
    runs[0].report()
    assert same(*(checkpoint(wm.explore("chain-9", out=run.path, steps=900)) for run in runs))


@pytest.mark.parametrize(("mishap", "raised"), [(sigterm, KeyboardInterrupt), (crash, MemoryError)])
def test_without_snapshots_no_episode_is_lost_or_doubled(mishap, raised, tmp_path, monkeypatch):
    arguments = {"out": tmp_path / "run", "preset": "tiny", "steps": 1500, "save": {"every": 710}}
    strike(monkeypatch, Recorder, "step", {1110: mishap})
    with pytest.raises(raised):
        wm.explore(Slider, **arguments)
    before = contents(wm.load(tmp_path / "run"))
    assert sum(len(episode) for episode in wm.load(tmp_path / "run").episodes()) >= 1080
    run = wm.explore(Slider, **arguments)
    assert contents(run)[: len(before)] == before
    assert run.info()["steps"] == sum(episode.steps for episode in run.episodes()) == 1500
    assert len({episode.observations[0, 0] for episode in run.episodes()}) == run.info()["episodes"]


def test_an_endless_episode_is_kept_as_far_as_the_checkpoint(tmp_path, monkeypatch):
    endless = type("Endless", (Slider,), {"step": lambda self, action: (*Slider.step(self, action)[:3], False, {})})
    strike(monkeypatch, Recorder, "step", {450: crash})
    with pytest.raises(MemoryError):
        wm.explore(endless, out=tmp_path / "run", preset="tiny", steps=600, save={"every": 400})
    assert [len(episode) for episode in wm.explore(endless, out=tmp_path / "run").episodes()] == [200, 200, 100, 100]


def test_a_larger_budget_goes_on_in_the_same_mlflow_run(tmp_path):
    first = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000).info()
    assert wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000).info() == first
    run = wm.explore(Slider, out=tmp_path / "run", steps=2000)
    info = run.info()
    assert (info["steps"], info["episodes"], info["updates"], info["mlflow"]) == (2000, 100, 49, first["mlflow"])
    assert len({episode.observations.tobytes() for episode in run.episodes()}) == 100
    assert logged_steps(run) == [500, 1000, 1500, 2000]


def test_adapting_resumes_to_the_same_policy_and_takes_no_shot_twice(slider, monkeypatch):
    options = {"shots": 2, "adapt": {"updates": 20, "reward_updates": 20}}
    of_other_tests = set(slider.path.glob("adaptations/unfinished*"))  # the run is shared
    unbroken = slider.adapt(near(0.5), **options)
    steps = strike(monkeypatch, Recorder, "step", {})
    strike(monkeypatch, Soap, "minimise", {7: sigterm, 18: sigterm, 41: sigterm, 70: sigterm, 125: crash})
    for stopped in [KeyboardInterrupt] * 4 + [MemoryError]:
        with pytest.raises(stopped):
            slider.adapt(near(0.5), **options)
    policy = slider.adapt(near(0.5), **options)
    assert same(*(read_tensors(each.path / "policy.safetensors") for each in (policy, unbroken)))
    assert (policy.forecast, len(steps)) == (unbroken.forecast, 40)
    assert set(slider.path.glob("adaptations/unfinished*")) == of_other_tests


def test_after_kill_9_no_worker_is_left_and_the_command_ends_as_the_unbroken_one(tmp_path):
    settings = SHORT | {"steps": 3000}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "worldmodel", "explore", "dmc/cartpole", "--out", tmp_path / "run", *flags]
    with psutil.Popen([*command, "--compute.workers=1", "--compute.learners=1"], stderr=subprocess.DEVNULL) as process:
        while not RunFolder(tmp_path / "run").progress().steps:
            assert process.poll() is None
            time.sleep(0.01)
        workers = process.children()
        process.kill()
    assert len(workers) == 2
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=10)[1])
    assert wm.load(tmp_path / "run").info()["steps"] < 3000
    runs = [wm.explore("dmc/cartpole", out=tmp_path / name, **settings) for name in ("run", "unbroken")]
    assert same(*map(checkpoint, runs))


def faulty(fault):
    def make():
        seen = []

        def observe(observation):
            seen.append(1)
            return fault(observation) if len(seen) > 400 else observation

        return gymnasium.wrappers.TransformObservation(Slider(), observe, None)

    return make


@pytest.mark.parametrize(
    ("fault", "compute", "raised", "message"),
    [
        (lambda observation: observation * np.nan, {}, wm.UserError, r"NaN in observation\[0\] at step \d+"),
        (lambda observation: 1 / 0, {}, wm.RunError, r"ZeroDivisionError at .*test_resume.py.*goes on from 600"),
        (lambda observation: os._exit(3), {"workers": 1}, wm.RunError, "died with status 3"),
        (lambda observation: time.sleep(999), {"workers": 1, "worker_timeout": 2}, wm.RunError, "no answer for 2 s"),
    ],
)
def test_a_fault_in_the_environment_is_named_and_the_last_checkpoint_loads(fault, compute, raised, message, tmp_path):
    compute = compute | {"learners": 0}
    with pytest.raises(raised, match=message):
        wm.explore(faulty(fault), out=tmp_path / "run", preset="tiny", save={"every": 300}, compute=compute)
    run = wm.load(tmp_path / "run")
    assert run.info()["steps"] == 600
    assert run.model.encode(next(run.episodes())).isfinite().all()
    assert MlflowClient().get_run(run.info()["mlflow"]["run_id"]).info.status == "FAILED"


def test_a_nan_loss_never_reaches_the_checkpoint(tmp_path, monkeypatch):
    learn = Plan2Explore.learn

    def diverge(module):
        if module.episode_log.steps > 700:
            torch.nn.init.constant_(module.learner.model.decoder.vector.output.bias, torch.nan)
        learn(module)

    monkeypatch.setattr(Plan2Explore, "learn", diverge)
    with pytest.raises(wm.RunError, match=r"diverged.*goes on from 600"):
        wm.explore(Slider, out=tmp_path / "run", preset="tiny", save={"every": 300})
    assert all(tensor.isfinite().all() for tensor in checkpoint(wm.load(tmp_path / "run")).values())


def test_a_full_disk_is_named_and_the_run_goes_on_afterwards(tmp_path, monkeypatch):
    def full(_):
        if len(steps) > 200:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        steps = strike(patch, Recorder, "step", {})
        patch.setattr(os, "fsync", full)
        with pytest.raises(wm.RunError, match=r"No space left on device.*goes on from 7\d\d"):
            wm.explore("dmc/cartpole", out=tmp_path / "run", **SHORT)
    assert not list(tmp_path.rglob("*.partial"))
    assert same(*(checkpoint(wm.explore("dmc/cartpole", out=tmp_path / name, **SHORT)) for name in ("run", "unbroken")))
