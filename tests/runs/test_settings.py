"""The settings that a run uses are the ones that were asked for and shown."""

import json

import pytest
import torch

import worldmodel as wm
from tests.environments import Dot, Slider
from worldmodel.cli import main
from worldmodel.exploration.spec import resolve
from worldmodel.runs.config import Config
from worldmodel.runs.overrides import flatten, read_settings

pytestmark = pytest.mark.usefixtures("untracked")
ROBOT = """<mujoco><worldbody><body><joint name="j"/><geom size=".1"/></body></worldbody>
<actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>"""


@pytest.mark.parametrize("text", ["100k", "1e5", "100_000", "0.1M", "'100000'", "100000.0"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_read_as_people_write_them(text, encoding, tmp_path):
    (tmp_path / "c.yaml").write_bytes(f"steps: {text}\r\ntrain:\r\n  learning-rate: 1e-3\r\n".encode(encoding))
    config = Config().override(read_settings(tmp_path / "c.yaml"))
    assert config.steps == 100_000
    assert config.train.learning_rate == 0.001


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("collect:\n  envs: 2\ncollect:\n  prefill: 9", "line 3 gives collect a second time"),
        ("collect:\n  envs: 2\n  envs: 3", "line 3 gives envs a second time"),
        ("collect.envs: 2\ncollect: {envs: 3}", "collect.envs twice"),
        ("task-weight: 2\ntask_weight: 3", "task_weight twice"),
        ("steps: 500.000", "write 500000"),
        ("steps: 1.500.000", "expected a whole number"),
        ("size: []", "size cannot be"),
    ],
)
def test_a_config_file_that_could_mean_two_things_is_refused(text, said, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(wm.UserError, match=said):
        Config().override(read_settings(tmp_path / "c.yaml"))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("chain-5", {"dqn.heads": 5}),
        ("chain-5", {"actor.horizon": 5, "explorer": "rnd"}),
        ("chain-5", {"collect.envs": 5, "explorer": "dqn"}),
        ("chain-5", {"tabular.epsilon": 0.5, "explorer": "dqn"}),
        ("chain-5", {"go_explore.random_actions": 5}),
        ("chain-5", {"bonus_weight": 2, "explorer": "dqn"}),
        ("chain-5", {"bonus_weight": 2, "explorer": "go-explore"}),
        ("chain-5", {"dqn.bonus_discount": 0.5, "explorer": "dqn"}),
        ("chain-5", {"tabular.count_scale": 2, "explorer": "optimistic"}),
        ("chain-5", {"go_explore.robustify_every": 5, "explorer": "go-explore"}),
        (Slider, {"size": 32}),
    ],
)
def test_a_setting_with_no_effect_is_refused(env, settings, tmp_path):
    with pytest.raises(wm.UserError, match=f"{next(iter(settings))} would have no effect"):
        wm.explore(env, out=tmp_path / "run", preset="tiny", **settings)
    assert not (tmp_path / "run").exists()


def test_a_replay_too_small_for_a_sequence_is_refused(tmp_path):
    with pytest.raises(wm.UserError, match=r"collect\.capacity cannot be 2"):
        wm.explore(Slider, out=tmp_path / "run", preset="tiny", collect={"capacity": 2})


def test_a_model_file_has_no_reward_to_follow(tmp_path):
    (tmp_path / "robot.xml").write_text(ROBOT)
    with pytest.raises(wm.UserError, match="has no reward"):
        wm.explore(str(tmp_path / "robot.xml"), out=tmp_path / "run", preset="tiny", task_weight=1)


def test_the_printed_settings_are_those_of_the_run(tmp_path, capsys):
    line = ["explore", "tests/environments.py:Dot", "--preset=tiny", "--episodes=1", "--collect.episode_limit=5"]
    assert main([*line, "--print-config", "--json"]) == 0
    printed = dict(flatten(json.loads(capsys.readouterr().out)["config"]))
    run = wm.explore(Dot, out=tmp_path / "run", preset="tiny", episodes=1, collect={"episode_limit": 5})
    assert printed == json.loads(json.dumps(run.config.flat()))
    assert [printed[name] for name in ("collect.actions_per_update", "train.batch", "train.length")] == [20, 8, 16]


def test_the_default_preset_follows_the_device_that_is_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert resolve(None, None, None, {}, None).preset == "gpu"
    assert resolve(None, None, None, {"compute.device": "cpu"}, None).preset == "cpu"


def test_a_refused_resume_names_a_keyword_and_not_its_value(tmp_path):
    def rig(token):
        return Slider()

    settings = {"out": tmp_path / "run", "preset": "tiny", "steps": 40}
    wm.explore(rig, env_kwargs={"token": "secret-1"}, **settings)
    with pytest.raises(wm.UserError, match="env_kwargs differs in token") as refusal:
        wm.explore(rig, env_kwargs={"token": "secret-2"}, **settings)
    assert "secret" not in str(refusal.value)
