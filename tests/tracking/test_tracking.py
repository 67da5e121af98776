import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow import MlflowClient

import worldmodel as wm
from tests.environments import Slider
from worldmodel.cli import main
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.folder import RunFolder, mlflow_location
from worldmodel.tracking import background
from worldmodel.tracking.backend import without_credentials


def history(run_id, name):
    return sorted(point.step for point in MlflowClient().get_metric_history(run_id, name))


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_mlflow_holds_the_exploration_and_its_adaptations(cartpole, tmp_path):
    def lean(physics):
        return physics.cart_position()  # <b>

    run = wm.load(cartpole)
    policy = run.adapt(lean)
    evaluation = policy.evaluate(2)
    parent = MlflowClient().get_run(run.info()["mlflow"]["run_id"])
    child = MlflowClient().get_run(policy.summary(None)["mlflow"]["run_id"])
    assert {"model.units", "version.torch", "seed"} <= parent.data.params.keys()
    assert {"bonus/mean", "model/kl", "speed/steps_per_second"} <= parent.data.metrics.keys()
    assert (parent.info.status, child.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent.info.run_id)
    assert child.data.metrics["return/actor"] == evaluation.mean
    MlflowClient().download_artifacts(child.info.run_id, "reward.py", tmp_path)
    assert "# <b>" in (tmp_path / "reward.py").read_text()


def test_a_moved_run_is_mirrored_into_the_store_beside_it(cartpole, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    moved = shutil.move(cartpole, tmp_path / "my runs, 100%" / "cartpole")
    location = wm.load(moved).adapt("swingup").summary(None)["mlflow"]
    assert (moved.parent / "mlflow.db").exists()
    there = MlflowClient(location["tracking_uri"])
    parent = there.get_run(location["run_id"]).data.tags["mlflow.parentRunId"]
    assert [point.step for point in there.get_metric_history(parent, "updates")][-1] == 2000

    renamed = moved.parent.rename(tmp_path / "renamed %41") / "cartpole"
    run = wm.load(renamed)
    run.adapt("balance")
    uri = run.policy().export_mlflow()[1]
    assert run.info()["mlflow"]["run_id"] == parent
    assert not moved.parent.exists()
    assert uri.startswith("runs:/")
    assert len(list(renamed.parent.glob("mlflow-artifacts/*/artifacts/reward.py"))) == 2
    assert len(list(renamed.parent.glob("mlflow-artifacts/*/artifacts/model/MLmodel"))) == 1


def mirrored(path):
    """The MLflow runs of an exploration and of its one adaptation."""
    background.sync_now(RunFolder(path))
    return {mlflow_location(each)["run_id"] for each in (path, path / "adaptations/001-swingup")}


@pytest.fixture
def small(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "frozen/format-1", tmp_path / "run")
    RunFolder(path).update_manifest(id=uuid.uuid4().hex)
    return path


def test_a_copy_gets_runs_of_its_own_and_a_moved_folder_keeps_them(small, tmp_path):
    original = mirrored(small)
    copy = mirrored(shutil.copytree(small, tmp_path / "copy"))
    assert len(original | copy) == 4
    assert mirrored(small.rename(tmp_path / "moved")) == original
    assert mirrored(tmp_path / "copy") == copy
    (tmp_path / "copy/mlflow.json").write_text('{"run')
    assert mirrored(tmp_path / "copy") == copy


def test_a_result_from_another_environment_is_shown_apart(small, capsys):
    (adaptation,) = AdaptationFolder.all_in(RunFolder(small))
    own = adaptation.record["evaluations"][0]
    adaptation.add_evaluation(own | {"env": "mujoco:heavy.xml", "mean": -77.0, "lengths": [4, 6], "terminated": 0.5})
    mirrored(small)
    metrics = MlflowClient().get_run(mlflow_location(adaptation.path)["run_id"]).data.metrics
    assert metrics["return/actor"] == own["mean"]
    assert metrics["other_env/mujoco_heavy_xml/return/actor"] == -77
    assert metrics["other_env/mujoco_heavy_xml/length/actor"] == 5
    assert main(["info", str(small)]) == 0
    headline, others = capsys.readouterr().out.split("In other environments")
    assert "-77" not in headline
    assert re.search(r"heavy.xml +actor +-77 .* 5 +50%", others)


def test_the_users_experiment_is_used_and_its_deletion_is_no_outage(small, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/robots")
    client = MlflowClient()
    experiment = client.get_experiment(client.get_run(mirrored(small).pop()).info.experiment_id)
    assert experiment.name == "/Users/me/robots"
    client.delete_experiment(experiment.experiment_id)
    mirrored(small)
    assert "'/Users/me/robots' was deleted" in capfd.readouterr().err


def test_a_store_that_mlflow_refuses_is_reported_with_its_reason(small, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mirrored(small)
    assert "migrate to a database" in capfd.readouterr().err


def test_work_goes_on_when_the_server_is_down_and_no_password_is_kept(tmp_path, monkeypatch, capfd):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{refusing.getsockname()[1]}")
        run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=600)
    said = capfd.readouterr().err
    assert run.info()["steps"] == 600
    assert "The work goes on" in said
    assert "secret" not in said + (run.path / "run.json").read_text()
    assert without_credentials("postgresql://me:secret@localhost/db?password=secret") == "postgresql://localhost/db"


def test_the_ui_command_serves_a_store_and_a_password_for_it_is_shown_nowhere(tmp_path, monkeypatch, capfd):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "worldmodel", "ui", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as server:
        try:
            while not listens(port):
                assert server.poll() is None
                time.sleep(0.2)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port}")
            run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000)
            assert history(run.info()["mlflow"]["run_id"], "updates") == [500, 1000]
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert "secret" not in "".join(capfd.readouterr())
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"secret" in file.read_bytes()]


def test_a_silent_server_is_waited_for_once_and_all_is_delivered_later(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "_SERVER_PATIENCE", 6)
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000)
        policy = run.adapt("env")
        began = time.monotonic()
        evaluation = policy.evaluate(2)
        assert time.monotonic() - began < 6
        assert run.info()["mlflow"]["run_id"] is None
    wm.explore(Slider, out=tmp_path / "run")
    assert history(run.info()["mlflow"]["run_id"], "updates") == [500, 1000]
    child = MlflowClient().get_run(policy.summary(None)["mlflow"]["run_id"])
    assert child.data.metrics["return/actor"] == evaluation.mean


@pytest.mark.parametrize("method", ["create_run", "log_batch", "set_tag"])
def test_a_lost_answer_doubles_nothing(method, tmp_path, monkeypatch):
    real, calls = getattr(MlflowClient, method), []

    def sometimes_unanswered(*arguments, **options):
        answer = real(*arguments, **options)
        calls.append(1)
        if len(calls) in (1, 3):
            raise ConnectionError
        return answer

    monkeypatch.setattr(MlflowClient, method, sometimes_unanswered)
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=1000)
    found = MlflowClient().search_runs(
        [MlflowClient().get_experiment_by_name("python:Slider").experiment_id], f"tags.run_folder = '{run.path}'"
    )
    assert [history(each.info.run_id, "updates") for each in found] == [[500, 1000]]


def test_many_runs_share_a_new_default_store(explored_cartpole, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    folders = [RunFolder(shutil.copytree(explored_cartpole, tmp_path / str(number))) for number in range(4)]
    for number, folder in enumerate(folders):
        folder.update_manifest(id=str(number))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(background.sync_now, folders))
    there = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = there.search_runs([there.get_experiment_by_name("dmc/cartpole-swingup").experiment_id])
    assert [run.data.metrics["episodes"] for run in runs] == [2] * 4


@pytest.mark.parametrize("password", ["secret", "se/cr#et", "a@b"])
def test_passwords_are_taken_out_of_uris(password):
    assert without_credentials(f"https://me:{password}@localhost:5000/x") == "https://localhost:5000/x"
