import json
import os
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import worldmodel as wm
from tests.environments import Anything, Slider
from worldmodel.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("dmc/pendulum", {}, "env is dmc/cartpole-swingup there"),
        ("dmc/cartpole", {"model.units": 8}, "model.units is 32"),
    ],
)
def test_another_run_is_never_written_over(cartpole, env, settings, message):
    before = (cartpole / "run.json").read_bytes()
    with pytest.raises(wm.UserError, match=message):
        wm.explore(env, out=cartpole, preset="tiny", **settings)
    assert (cartpole / "run.json").read_bytes() == before


@pytest.mark.usefixtures("untracked")
def test_a_run_is_not_resumed_in_another_environment_of_the_same_name(tmp_path):
    def slider(speed):
        class Geared(Slider):
            def step(self, action):
                return super().step(speed * action)

        return Geared

    wm.explore(slider(1), out=tmp_path, preset="tiny", steps=40)
    with pytest.raises(wm.UserError, match="holds another run"):
        wm.explore(slider(0.5), out=tmp_path, steps=80)
    assert wm.explore(slider(1), out=tmp_path, steps=80).info()["steps"] == 80


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_of_something_else_is_never_written_to(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(wm.UserError, match="not a run"):
        wm.explore(Slider, out=tmp_path, preset="tiny")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_a_second_writer_is_refused(cartpole):
    with RunFolder(cartpole).writing(), pytest.raises(wm.UserError, match="Another process"):
        wm.explore("dmc/cartpole", out=cartpole, steps=4000)


def test_a_newer_format_is_refused(cartpole):
    manifest = json.loads((cartpole / "run.json").read_text())
    (cartpole / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(wm.UserError, match="format 99"):
        wm.load(cartpole)


def test_one_changed_byte_of_a_checkpoint_is_found(cartpole):
    data = bytearray((cartpole / "checkpoints/latest.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (cartpole / "checkpoints/latest.safetensors").write_bytes(data)
    with pytest.raises(wm.UserError, match="checksum"):
        wm.load(cartpole).adapt("swingup")


@pytest.mark.parametrize("entry", ["env", "explorer"])
def test_a_name_in_a_run_folder_is_never_imported(cartpole, entry, tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    manifest = json.loads((cartpole / "run.json").read_text())
    (manifest if entry == "env" else manifest["config"])[entry] = f"{tmp_path}/trap.py:make"
    (cartpole / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(wm.UserError, match=r"another run|Name it again"):
        wm.explore("dmc/cartpole", out=cartpole, steps=2100)


def test_a_million_large_frames_are_refused_with_what_they_need(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50e9))
    large = partial(Anything, Box(0, 255, (256, 256, 3), np.uint8), Discrete(2))
    with pytest.raises(wm.UserError, match=r"GB of memory and \d\d\d\.\d GB of disk.*only 50.0 GB of disk"):
        wm.explore(large, out=tmp_path / "run", preset="tiny", steps="1M", compute={"memory": "64000M"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("capacity", [300, 1000])
def test_the_budget_may_equal_or_exceed_the_replays_capacity(capacity, tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000, collect={"capacity": capacity})
    assert sum(episode.steps for episode in run.episodes()) == 1000


def test_a_policy_acts_ten_thousand_times_in_a_fresh_process_with_flat_memory(cartpole):
    wm.load(cartpole).adapt("swingup")
    shutil.rmtree(cartpole / "episodes")
    script = """
import sys, psutil, worldmodel as wm
policy, state, sizes = wm.load(sys.argv[1]).policy("swingup"), None, []
for calls in (500, 10_000):
    for _ in range(calls):
        action, state = policy.act({"position": [0, 1, 0], "velocity": [0, 0]}, state)
    sizes.append(psutil.Process().memory_info().vms)  # huge pages move the resident size by themselves
print(sizes[1] - sizes[0])
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert int(subprocess.check_output([sys.executable, "-c", script, cartpole], env=hidden)) < 2e6
