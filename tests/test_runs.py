import json
import os
import shutil
import signal
import socket

import gymnasium
import pytest

import worldmodel as wm
from tests.environments import Slider
from worldmodel.experiment.tracking import without_credentials
from worldmodel.runs.config import Config, read_settings
from worldmodel.runs.folder import RunFolder


def client():
    from mlflow import MlflowClient  # after the project has turned its telemetry off

    return MlflowClient()


def logged_steps(run):
    return [point.step for point in client().get_metric_history(run.info()["mlflow"]["run_id"], "updates")]


def test_a_larger_budget_goes_on_in_the_same_mlflow_run(tmp_path):
    first = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000).info()
    assert wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000).info() == first
    run = wm.explore(Slider, out=tmp_path / "run", steps=2000)
    info = run.info()
    assert (info["steps"], info["episodes"], info["updates"], info["mlflow"]) == (2000, 100, 49, first["mlflow"])
    assert len({episode.observations.tobytes() for episode in run.episodes()}) == 100
    assert logged_steps(run) == [500, 1000, 1500, 2000]


@pytest.mark.parametrize(
    ("mishap", "raised"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), KeyboardInterrupt),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
)
def test_an_interrupted_run_resumes(mishap, raised, tmp_path):
    calls = []

    def interrupted():
        def count(reward):
            calls.append(1)
            return mishap() or 0 if len(calls) == 1110 else reward

        return gymnasium.wrappers.TransformReward(Slider(), count)

    arguments = {"out": tmp_path / "run", "preset": "tiny", "steps": 1500, "save": {"every": 700}}
    with pytest.raises(raised):
        wm.explore(interrupted, **arguments)
    assert wm.load(tmp_path / "run").info()["steps"] == (1110 if raised is KeyboardInterrupt else 700)
    run = wm.explore(interrupted, **arguments)
    assert run.info()["steps"] == sum(episode.steps for episode in run.episodes()) == 1500
    assert logged_steps(run) == ([500, 1000, 1110, 1500] if raised is KeyboardInterrupt else [500, 1000, 1500])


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


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_of_something_else_is_never_written_to(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(wm.UserError, match="not a run"):
        wm.explore(Slider, out=tmp_path, preset="tiny")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "{}")]


def test_a_second_writer_is_refused(cartpole):
    with RunFolder(cartpole).writing(), pytest.raises(wm.UserError, match="Another process"):
        wm.explore("dmc/cartpole", out=cartpole, steps=4000)


@pytest.mark.parametrize("name", ["episodes/0000001.npz", "checkpoints/latest.safetensors", "run.json"])
def test_a_damaged_file_is_named(cartpole, name):
    (cartpole / name).write_bytes((cartpole / name).read_bytes()[:300])
    with pytest.raises(wm.UserError, match=f"{name} is missing or damaged"):
        wm.load(cartpole).adapt("swingup")


def test_a_newer_format_is_refused(cartpole):
    manifest = json.loads((cartpole / "run.json").read_text())
    (cartpole / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(wm.UserError, match="format 99"):
        wm.load(cartpole)


def test_mlflow_holds_the_exploration_and_its_adaptations(cartpole, tmp_path):
    def lean(physics):
        return physics.cart_position()  # <b>

    run = wm.load(cartpole)
    policy = run.adapt(lean)
    evaluation = policy.evaluate(2)
    parent = client().get_run(run.info()["mlflow"]["run_id"])
    child = client().get_run(policy.summary(None)["mlflow"]["run_id"])
    assert {"model.units", "version.torch", "seed"} <= parent.data.params.keys()
    assert {"ensemble/disagreement", "model/kl", "speed/steps_per_second"} <= parent.data.metrics.keys()
    assert (parent.info.status, child.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent.info.run_id)
    assert child.data.metrics["return/actor"] == evaluation.mean
    client().download_artifacts(child.info.run_id, "reward.py", tmp_path)
    assert "# <b>" in (tmp_path / "reward.py").read_text()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_a_moved_run_is_mirrored_into_the_store_beside_it(cartpole, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    moved = shutil.move(cartpole, tmp_path / "my runs, 100%" / "cartpole")
    location = wm.load(moved).adapt("swingup").summary(None)["mlflow"]
    assert (moved.parent / "mlflow.db").exists()
    there = MlflowClient(location["tracking_uri"])
    parent = there.get_run(location["run_id"]).data.tags["mlflow.parentRunId"]
    assert [point.step for point in there.get_metric_history(parent, "updates")][-1] == 2000


def test_work_goes_on_when_the_server_is_down_and_no_password_is_kept(tmp_path, monkeypatch, capfd):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{refusing.getsockname()[1]}")
        run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=600)
    said = capfd.readouterr().err
    assert (run.info()["steps"], "The work goes on" in said) == (600, True)
    assert "secret" not in said + (run.path / "run.json").read_text()
    assert without_credentials("postgresql://me:secret@localhost/db?password=secret") == "postgresql://localhost/db"


@pytest.mark.parametrize("text", ["100k", "1e5", "100_000", "0.1M", "'100000'", "100000.0"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_read_as_people_write_them(text, encoding, tmp_path):
    (tmp_path / "c.yaml").write_bytes(f"steps: {text}\r\ntrain:\r\n  learning-rate: 1e-3\r\n".encode(encoding))
    config = Config().override(read_settings(tmp_path / "c.yaml"))
    assert (config.steps, config.train.learning_rate) == (100_000, 0.001)
