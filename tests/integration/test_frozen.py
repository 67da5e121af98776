"""Runs that earlier releases wrote. They are never made again: each must keep opening, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import worldmodel as wm

FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.mark.parametrize("name", sorted(path.name for path in FROZEN.iterdir() if path.is_dir()))
def test_a_frozen_run_opens_acts_adapts_and_resumes(name, tmp_path):
    run, expected = (
        wm.load(shutil.copytree(FROZEN / name, tmp_path / name)),
        json.loads((FROZEN / f"{name}.json").read_text()),
    )
    assert expected["info"].items() <= run.info().items()
    assert [each["evaluations"][0]["mean"] for each in run.info()["adaptations"]] == [expected["evaluation"]]
    assert [rewards.sum() for rewards in run.relabel("balance")] == pytest.approx(expected["balance"], rel=1e-4)
    policy, state, actions = run.policy("swingup"), None, []
    for observation in next(run.episodes()).observations[:5]:
        action, state = policy.act(observation, state)
        actions.append(action)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert run.adapt("balance", at=run.info()["kept_steps"][0]).label == "zero-shot"
    assert sum(episode.steps for episode in wm.explore("dmc/cartpole", out=run.path).episodes()) == run.info()["budget"]
