import os
import shutil
from pathlib import Path

import pytest
import torch

import worldmodel as wm
from tasks.physics import rendering
from tests.environments import Slider
from worldmodel.tracking import background

ARM = str(Path(__file__).parents[1] / "docs" / "arm.xml")
torch.set_num_threads(1)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # for the tests' own calls to MLflow


def needs(found, what):
    """Skip on a machine that lacks a system package, unless it is CI's, which installs them."""
    if not found:
        (pytest.fail if os.environ.get("WORLDMODEL_TEST_ALL") else pytest.skip)(f"needs {what}")


def needs_renderer():
    try:
        rendering.backend()
    except wm.UserError:
        needs(False, "OpenGL")


@pytest.fixture(scope="session", autouse=True)
def one_store(tmp_path_factory):
    """Creating an MLflow database takes seconds, so tests share one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")
        yield


@pytest.fixture
def untracked(monkeypatch):
    """For tests that are not about MLflow, and would spend most of their time in it."""
    monkeypatch.setattr(background.BackgroundSync, "_work", lambda self: None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def explored_cartpole(tmp_path_factory, one_store):
    return wm.explore("dmc/cartpole", out=tmp_path_factory.mktemp("runs") / "cartpole", preset="tiny", steps=2000).path


@pytest.fixture
def cartpole(explored_cartpole, tmp_path):
    """The path of a tiny run that the test may change."""
    return shutil.copytree(explored_cartpole, tmp_path / "cartpole")


@pytest.fixture(scope="session")
def slider(tmp_path_factory, one_store):
    """A run whose model is good enough to solve its small environment."""
    out = tmp_path_factory.mktemp("runs") / "slider"
    settings = {"collect": {"envs": 8, "actions_per_update": 8}, "adapt": {"updates": 150, "reward_updates": 200}}
    return wm.explore(Slider, out=out, preset="tiny", steps=4000, **settings)
