import copy
import ctypes.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import worldmodel as wm
from tasks.physics import rendering
from tasks.physics.simulator import Simulator, simulator_of
from tests.conftest import needs_renderer
from tests.environments import Dot
from tests.learners import same
from worldmodel.cli import main
from worldmodel.runs.checkpoints import read_tensors

BRIEFLY = {"preset": "tiny", "steps": 120, "collect.prefill": 40, "adapt.updates": 2, "adapt.reward_updates": 4}
UNSET = {name: value for name, value in os.environ.items() if name not in ("MUJOCO_GL", "PYOPENGL_PLATFORM")}


def test_images_are_learned_from(tmp_path):
    settings = {"collect": {"envs": 8, "actions_per_update": 8}, "adapt": {"updates": 150, "reward_updates": 400}}
    run = wm.explore(Dot, out=tmp_path / "run", preset="tiny", steps=5600, explorer="random", **settings)
    policy = run.adapt("env")
    assert policy.evaluate().mean > 20 > 8 > policy.random_baseline().mean

    episode, model = next(run.episodes()), run.model
    frames = [model.decode(model.imagine(model.encode(episode)[2], [[push]] * 5))[-1] for push in (-1.0, 1.0)]
    brightness = [frame.view(8, 16).mean(0).clamp(min=0) for frame in frames]
    left, right = ((each * torch.arange(16)).sum() / each.sum() for each in brightness)
    assert right - left > 3  # columns; so small a model smears the bar, which truly moves 7.5

    program = torch.export.load(policy.export(tmp_path / "policy.pt2")).module()
    action, _ = program(torch.tensor(episode.flat_observations[:3]).float(), torch.zeros(3, model.latent_size + 2))
    np.testing.assert_allclose(action[0], policy.act(episode.observations[0])[0], atol=1e-4)


def test_a_replay_on_disk_changes_nothing(tmp_path, monkeypatch, capfd):
    from worldmodel.exploration import preflight

    runs = [wm.explore(Dot, out=tmp_path / "memory", **BRIEFLY)]
    monkeypatch.setattr(preflight, "free_memory", lambda: 1.5e9)
    runs.append(wm.explore(Dot, out=tmp_path / "disk", **BRIEFLY))
    assert capfd.readouterr().err.count("replayed from disk") == 1
    assert same(*(read_tensors(run.path / "checkpoints/latest.safetensors") for run in runs))


def test_dm_control_is_drawn_once_an_action_and_relabelled_from_its_state(tmp_path, monkeypatch):
    needs_renderer()
    drawn, render = [], Simulator.render
    monkeypatch.setattr(Simulator, "render", lambda *arguments: drawn.append(1) or render(*arguments))
    run = wm.explore("dmc/cartpole", out=tmp_path / "run", obs="pixels", size="24x32", camera=1, **BRIEFLY)
    assert 30 < len(drawn) < 40
    episode, env = next(run.episodes()), wm.make_env("dmc/cartpole", obs="pixels", size=(24, 32), camera="lookatcart")
    assert (episode.observations.shape, episode.observations.dtype) == ((16, 24, 32, 3), np.uint8)
    env.reset(seed=episode.seed)
    np.testing.assert_array_equal([env.step(episode.actions[0])[0] for _ in range(4)][-1], episode.observations[1])
    assert episode.observations[1].std() > 5
    np.testing.assert_allclose(run.relabel("swingup")[0], episode.rewards)
    assert env.action_space.contains(run.adapt("balance").act(episode.observations[0])[0])


def test_in_a_small_picture_a_thin_part_does_not_flicker_as_it_moves():
    needs_renderer()

    def flicker(**settings):
        with wm.make_env("dmc/cartpole", obs="pixels", size=16, **settings) as env:
            env.reset(seed=0)
            physics, reds = simulator_of(env).physics, []
            for place in np.linspace(0, 0.4, 30):
                physics.data.qpos[:] = place, np.pi
                physics.forward()
                reds.append(env.show(None)[9:12, :, 0].sum(dtype=float))
        return np.std(reds)

    assert flicker() < flicker(fit_drawing=False) / 2


@pytest.mark.parametrize("fit", [True, False])
def test_drawing_leaves_the_model_alone_and_unfitted_is_dm_controls_own(fit):
    needs_renderer()
    with wm.make_env("dmc/ball_in_cup", obs="pixels", fit_drawing=fit) as env, wm.make_env("dmc/ball_in_cup") as bare:
        image, _ = env.reset(seed=0)[0], bare.reset(seed=0)
        drawn, plain = (simulator_of(each) for each in (env, bare))
        assert drawn.model.vis.quality == plain.model.vis.quality
        assert copy.deepcopy(drawn).model.nq == 4
        plain.model.vis.quality.shadowsize = 0
        with rendering.on_demand():
            theirs = plain.physics.render(64, 64, 0, render_flag_overrides={"shadow": False, "reflection": False})
    difference = abs(image.astype(float) - theirs).mean()
    assert 0 < difference < 1 if fit else difference == 0


def test_a_gymnasium_environment_is_drawn_in_grey_beside_its_state(tmp_path):
    run = wm.explore("Pendulum-v1", out=tmp_path / "run", obs="both", size=16, grey=True, **BRIEFLY | {"steps": 20})
    observation = next(run.episodes()).observations[0]
    assert (observation["pixels"].shape, observation["state"].shape) == ((16, 16, 1), (3,))
    assert observation["pixels"].min() < 200


def test_images_need_nothing_set_and_the_exit_is_quiet():
    needs_renderer()
    script = """
import worldmodel as wm
kept = [wm.make_env(name, obs="pixels", size=16) for name in ("dmc/walker", "InvertedPendulum-v5")]
print([env.reset(seed=0)[0].std() > 1 for env in kept], wm.make_env("dmc/quadruped-escape").reset(seed=0)[1])
"""
    done = subprocess.run([sys.executable, "-c", script], env=UNSET, capture_output=True, text=True)
    assert done.stdout.strip() == "[np.True_, np.True_] {}"
    assert done.stderr == ""


@pytest.fixture
def no_gl(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(rendering, "_is_headless", lambda: True)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)


def test_with_no_gl_states_work_and_images_name_the_package(no_gl, cartpole, tmp_path):
    run = wm.load(cartpole)
    with pytest.raises(wm.UserError, match="libosmesa6"):
        run.adapt("swingup").video()
    with pytest.raises(wm.UserError, match="libosmesa6"):
        wm.explore("dmc/cartpole", out=tmp_path / "run", obs="pixels", **BRIEFLY)
    page = run.report().read_text()
    assert "libosmesa6" in page
    assert "Cells reached" in page


@pytest.mark.parametrize(
    ("gpu", "driver", "libraries", "chosen"),
    [
        (True, True, "EGL OSMesa", "egl"),
        (True, False, "EGL OSMesa", "osmesa"),
        (False, True, "EGL OSMesa", "osmesa"),
        (False, True, "EGL", "egl"),
    ],
)
def test_the_backend_follows_the_machine(no_gl, monkeypatch, gpu, driver, libraries, chosen):
    monkeypatch.setattr(rendering, "_has_gpu", lambda: gpu)
    monkeypatch.setattr(rendering, "_egl_starts", lambda: driver)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: name in libraries)
    assert rendering.backend() == chosen
    monkeypatch.setattr(rendering, "_is_headless", lambda: False)
    assert rendering.backend() == "glfw"


def test_doctor(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert main(["doctor", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["device"]["type"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert "libosmesa6" in found["renderer"]["problem"]
    assert found["tracking"] == {"uri": f"sqlite:///{tmp_path}/mlflow.db", "problem": None}
