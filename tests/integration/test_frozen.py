"""Runs of each format, beside the values that the code which wrote them gave. They are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import worldmodel as wm
from tests.conftest import needs_renderer
from worldmodel.runs import presets
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.overrides import without_compute

FROZEN = Path(__file__).parents[1] / "frozen"
pytestmark = pytest.mark.usefixtures("untracked")


@pytest.fixture(params=sorted(path.name for path in FROZEN.iterdir() if path.is_dir()))
def frozen(request, tmp_path):
    """A copy of the run, and what is expected of it."""
    name = request.param
    if "pixels" in name:
        needs_renderer()
    return shutil.copytree(FROZEN / name, tmp_path / name), json.loads((FROZEN / f"{name}.json").read_text())


def test_a_frozen_run_opens_whole_and_gives_its_returns_again(frozen):
    path, expected = frozen
    run = wm.load(path)
    assert expected["info"].items() <= run.info().items()
    assert [each["evaluations"][0]["returns"] for each in run.info()["adaptations"]] == [expected["returns"]]
    for reward, sums in expected["relabelled"].items():
        assert [rewards.sum() for rewards in run.relabel(reward)] == pytest.approx(sums, rel=1e-4)

    policy, state, actions = run.policy(expected["reward"], shots=expected["shots"]), None, []
    for observation in next(run.episodes()).observations[:5]:
        action, state = policy.act(observation, state)
        actions.append(action)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    tolerance = 0.05 if run.config.obs == "pixels" else 1e-3  # renderers differ in a few pixels
    assert policy.evaluate(len(expected["returns"])).returns == pytest.approx(expected["returns"], rel=tolerance)


def test_a_frozen_run_adapts_and_resumes_with_the_settings_that_it_began_with(frozen, monkeypatch):
    path, expected = frozen
    manifest = RunFolder(path).manifest
    monkeypatch.delitem(presets.PRESETS, manifest["preset"])
    monkeypatch.setitem(presets.PRESETS, presets.default_preset(), {"model.units": 5, "collect.envs": 3})
    compute, budget = {"compile": False, "workers": 0}, manifest["config"]["steps"] + 16
    at = next(iter(expected["info"]["kept_steps"]), None)
    assert wm.load(path).adapt(expected["reward"], at=at, compute=compute).label == "zero-shot"

    before = [episode.unit_actions for episode in wm.load(path).episodes()]
    run = wm.explore(manifest["env"], out=path, steps=budget, compute=compute)
    assert without_compute(run.config.flat()) == without_compute(manifest["config"]) | {"steps": budget}
    assert sum(episode.steps for episode in run.episodes()) == run.info()["steps"] == budget
    np.testing.assert_equal([episode.unit_actions for episode in run.episodes()][: len(before)], before)
