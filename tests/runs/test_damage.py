"""A run with one file lost or cut short keeps all its other files."""

import json
import os
import shutil
from pathlib import Path

import pytest

import worldmodel as wm
from tests.environments import Slider
from worldmodel.cli import main
from worldmodel.exploration.plan2explore import Plan2Explore

pytestmark = pytest.mark.usefixtures("untracked")
FROZEN = Path(__file__).parents[1] / "frozen"
RECORD, POLICY = "adaptations/001-swingup/adaptation.json", "adaptations/001-swingup/policy.safetensors"
COMMANDS = {
    "explore": "explore dmc/cartpole --out run --steps 408",
    "adapt": "adapt run --reward env --episodes 0 --adapt.updates 1 --adapt.reward_updates 1",
    "evaluate": "evaluate run --reward swingup --episodes 1",
}
NEEDED_BY = {
    "run.json": COMMANDS.keys(),
    "checkpoints/latest.safetensors": COMMANDS.keys(),
    "checkpoints/model-250.safetensors": (),
    "episodes/0000000.npz": ("explore", "adapt"),
    "episodes/0000001.npz": ("explore", "adapt"),
    "metrics.jsonl": ("explore",),
    RECORD: ("explore", "evaluate"),
    POLICY: ("evaluate",),
    "adaptations/001-swingup/metrics.jsonl": (),
}
"""The commands that must name each file."""
REWRITTEN_BY = {"explore": {"run.json", "metrics.jsonl", "checkpoints/latest.safetensors"}, "evaluate": {RECORD}}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FROZEN / "format-1", tmp_path / "run")


def test_every_file_is_tried(run):
    assert contents(run).keys() == NEEDED_BY.keys()


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 40)], ids=["deleted", "truncated"])
@pytest.mark.parametrize("name", NEEDED_BY)
def test_a_damaged_file_is_named_and_no_other_suffers(run, name, damage, capsys):
    damage(run / name)
    for command, line in COMMANDS.items():
        before, status = contents(run), main(line.split())
        said, after = "".join(capsys.readouterr()), contents(run)
        if command in NEEDED_BY[name]:
            assert Path(name).name in said, command
        else:
            assert status == 0, said
        changed = {file for file, content in before.items() if after.get(file) != content}
        assert before.keys() <= after.keys()
        assert changed <= (REWRITTEN_BY.get(command, set()) if status == 0 else set())


def test_a_run_without_snapshots_keeps_its_model_when_its_checkpoint_is_lost(tmp_path):
    run = shutil.copytree(FROZEN / "format-1-discrete", tmp_path / "run")
    (run / "checkpoints/latest.safetensors").unlink()
    before = contents(run)
    with pytest.raises(wm.UserError, match=r"latest\.safetensors is missing"):
        wm.explore("CartPole-v1", out=run)
    assert contents(run) == before


@pytest.mark.parametrize("content", ["{}", "[]", '{"format_version": "two"}', '{"settings": 3}'])
def test_a_record_that_is_no_record_is_named(run, content):
    (run / RECORD).write_text(content)
    assert "adaptation.json is missing or damaged" in wm.load(run).info()["problems"][0]
    with pytest.raises(wm.UserError, match=r"adaptation\.json is missing or damaged"):
        wm.load(run).policy("swingup")


def test_a_run_that_cannot_be_written_is_evaluated(run, capsys, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("filelock.FileLock", refuse)  # permissions alone would not stop root
    assert main([*COMMANDS["evaluate"].split(), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["rewards"]["swingup"]["mean"] == pytest.approx(0.03175, rel=1e-3)
    assert "not recorded" in err


@pytest.mark.parametrize(("rounds", "correction"), [(0, {"seed": 3}), (30, {"model.units": 8})])
def test_after_a_crash_before_the_first_checkpoint_the_corrected_call_works(rounds, correction, tmp_path, monkeypatch):
    step, settings = Plan2Explore.advance, {"out": tmp_path / "run", "preset": "tiny", "steps": 100}

    def crash(module):
        if module.episode_log.rounds == rounds:
            raise MemoryError
        return step(module)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Plan2Explore, "advance", crash)
        wm.explore(Slider, **settings, model={"units": 64})
    run = wm.explore(Slider, **settings | correction)
    assert run.info()["steps"] == 100
    assert run.config.model.units == correction.get("model.units", 32)


def test_a_later_episode_is_never_read_for_one_whose_file_is_lost(tmp_path):
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", explorer="random", steps=400)
    (run.path / "episodes/0000000.npz").unlink()
    (run.path / "episodes/0000001.npz").unlink()
    with pytest.raises(wm.UserError, match=r"0000000\.npz is missing"):
        next(run.context.folder.episodes().read(start=1))


def test_a_video_that_could_not_be_saved_is_given_no_path(run, capsys, monkeypatch):
    monkeypatch.setattr(wm.Policy, "video", lambda *_, **__: wm.Video(b""))
    assert main([*COMMANDS["evaluate"].split(), "--video", "--json"]) == 0
    out, err = capsys.readouterr()
    assert '"video"' not in out
    assert "videos are not saved" in err
