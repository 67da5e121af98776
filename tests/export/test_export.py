import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import gymnasium
import minari
import mlflow
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple, flatten

import worldmodel as wm
from tests.conftest import ARM
from tests.environments import Anything, Slider, near
from worldmodel.cli import main

WITHOUT_US = """
import json, sys
sys.modules.update(dict.fromkeys(["worldmodel", "planners", "tasks", "gymnasium", "einops"]))
import numpy as np, torch
path, uri, observations = json.load(sys.stdin)
files = {"about.json": ""}
program, about = torch.export.load(path, extra_files=files).module(), json.loads(files["about.json"])
import mlflow
model = mlflow.pyfunc.load_model(uri)
state, carried, actions = torch.zeros(1, about["state_size"]), np.zeros((1, about["state_size"]), np.float32), []
for observation in observations:
    action, state = program(torch.tensor([observation]), state)
    answer = model.predict({"observation": np.float32([observation]), "state": carried})
    carried = answer["state"]
    actions.append([action[0].tolist(), answer["action"][0].tolist()])
print(json.dumps(actions))
"""


def test_exported_policies_act_alike_in_a_process_without_this_project(cartpole, capsys):
    run = wm.load(cartpole)
    policy, episode, state, actions = run.adapt("swingup"), next(run.episodes()), None, []
    for observation in episode.observations[:30]:
        action, state = policy.act(observation, state)
        actions.append([action, action])
    results = []
    for flags in ([], ["--format", "mlflow", "--reward", "swingup"]):
        assert main(["export", str(cartpole), "--json", *flags]) == 0
        results.append(json.loads(capsys.readouterr().out))
    request = json.dumps([results[0]["path"], results[1]["model_uri"], episode.flat_observations[:30].tolist()])
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_US], input=request, text=True)
    np.testing.assert_allclose(json.loads(printed), actions, atol=1e-5)
    assert np.ptp(actions) > 0.01
    assert mlflow.register_model(results[1]["model_uri"], "swingup").version == 1
    with pytest.raises(wm.UserError, match="--planner actor"):
        run.policy("swingup", planner="mpc").export()


def test_minari_reads_the_export_and_a_model_is_fitted_to_it(slider, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    slider.export_minari(tmp_path / "slider-v0", near(1))
    dataset = minari.load_dataset("slider-v0")
    for theirs, ours, rewards in zip(dataset, slider.episodes(), slider.relabel(near(1)), strict=True):
        np.testing.assert_equal(
            (theirs.observations, theirs.actions, theirs.rewards), (ours.observations, ours.actions, rewards)
        )
        assert theirs.truncations.nonzero()[0].tolist() == [19]
        assert not theirs.terminations.any()

    run = wm.import_minari(
        "slider-v0", out=tmp_path / "run", preset="tiny", adapt={"updates": 150, "reward_updates": 200}
    )
    assert run.adapt(near(-1)).label == "offline"
    assert wm.load(run.path, env=Slider).policy(near(-1)).evaluate().mean > -8  # random actions earn -20


def test_nested_spaces_and_pictures_go_there_and_back(tmp_path):
    observations = Dict([("z", Discrete(3, start=1)), ("eye", Box(0, 255, (32, 32, 3), np.uint8))])
    actions = Tuple([MultiBinary(2), Box(0, 9, (2,))])
    run = wm.explore(partial(Anything, observations, actions), out=tmp_path / "run", preset="tiny", steps=30)
    again = wm.import_minari(run.export_minari(), out=tmp_path / "again", preset="tiny", adapt={"reward_updates": 1})
    for ours, theirs in zip(run.episodes(), again.episodes(), strict=True):
        assert theirs.truncated == ours.truncated
        np.testing.assert_array_equal(theirs.flat_observations, ours.flat_observations)
        np.testing.assert_allclose(flatten(actions, theirs.actions[-1]), flatten(actions, ours.actions[-1]), atol=1e-5)


def test_an_export_replaces_only_an_earlier_one(cartpole, tmp_path):
    run = wm.load(cartpole)
    assert run.export_minari(tmp_path / "a-v0") == run.export_minari(tmp_path / "a-v0", "balance")
    (tmp_path / "b-v0").mkdir()
    (tmp_path / "b-v0/thesis.tex").touch()
    with pytest.raises(wm.UserError, match="not an earlier export"):
        run.export_minari(tmp_path / "b-v0")
    (tmp_path / "a-v0/data/notes.txt").touch()
    with pytest.raises(wm.UserError, match=r"holds data/notes\.txt"):
        run.export_minari(tmp_path / "a-v0")


@pytest.fixture
def stored(tmp_path, untracked):
    """A small run with a policy, in a folder whose name a URI would read otherwise."""
    return wm.load(shutil.copytree(Path(__file__).parents[1] / "frozen/format-1", tmp_path / "100%41/run"))


@pytest.mark.parametrize("name", ["run.json", "mine.pt2", "mine", "episodes", "mine.gif"])
def test_no_export_replaces_a_file_of_anything_else(stored, name):
    if not (path := stored.path / name).exists():
        path.write_text("mine")
    before = path.is_file() and path.read_bytes()
    for export in (stored.policy().export, wm.Video(b"GIF89a").save):
        with pytest.raises(wm.UserError, match=name):
            export(path)
    assert before == (path.is_file() and path.read_bytes())


def test_a_name_that_promises_another_format_is_refused(stored, tmp_path):
    with pytest.raises(wm.UserError, match=r"\.pt2"):
        stored.policy().export(tmp_path / "policy.tflite")
    video = wm.Video.of([np.zeros((4, 4, 3), np.uint8)] * 2)
    assert video.save(tmp_path / "a.gif").path == video.save(tmp_path / "a.gif").path
    with pytest.raises(wm.UserError, match=r"\.gif"):
        video.save(tmp_path / "a.mp4")


def test_exports_hold_no_path_of_this_machine_and_replace_their_own_kind(stored):
    policy = stored.policy()
    program, folder = policy.export(), policy.export_mlflow()[0]
    with zipfile.ZipFile(program) as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    contents += [file.read_bytes() for file in folder.iterdir() if file.is_file()]
    for place in (Path(wm.__file__).parents[1], sys.prefix, tempfile.gettempdir()):
        assert not [content[:80] for content in contents if f"{place}/".encode() in content]
    (folder / "thesis.tex").touch()
    with pytest.raises(wm.UserError, match=r"thesis\.tex"):
        policy.export_mlflow()


def test_a_dataset_without_spaces_makes_no_environment(stored, tmp_path, monkeypatch):
    file = stored.export_minari(tmp_path / "a-v0") / "data/metadata.json"
    metadata = json.loads(file.read_text()) | {"env_spec": gymnasium.spec("Pendulum-v1").to_json()}
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    monkeypatch.setattr(gymnasium, "make", pytest.fail)
    with pytest.raises(wm.UserError, match="does not state its action_space"):
        wm.import_minari(tmp_path / "a-v0", out=tmp_path / "new")


def test_an_imported_run_that_lost_its_checkpoint_keeps_its_episodes(stored, tmp_path):
    settings = {"out": tmp_path / "new", "preset": "tiny", "adapt.reward_updates": 1}
    run = wm.import_minari(dataset := stored.export_minari(), **settings)
    assert wm.import_minari(dataset, out=run.path).info() == run.info()
    (run.path / "checkpoints/latest.safetensors").unlink()
    with pytest.raises(wm.UserError, match=r"latest\.safetensors is missing"):
        wm.import_minari(dataset, **settings)
    assert list(run.path.glob("episodes/*"))


def test_rewards_and_the_forecast_keep_their_scale_through_minari_with_an_action_repeat(tmp_path, untracked):
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=200, action_repeat=4)
    again = wm.import_minari(run.export_minari(), out=tmp_path / "again", preset="tiny", adapt={"reward_updates": 4})
    for reward in ("env", lambda before, action, after: after[0] - before[0] + action[0]):
        np.testing.assert_allclose(again.relabel(reward), run.relabel(reward), atol=1e-5)
    policy = again.adapt(lambda before, action, after: 1 + 1e-3 * after[0], adapt={"updates": 1})
    assert policy.forecast.expected_return == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task_weight": 1}, "task_weight would have no effect"),
        ({"steps": 10}, "steps would have no effect"),
        ({"model.units": "10M"}, "Lower model.units"),
    ],
)
def test_an_import_refuses_useless_and_impossible_settings_before_writing(settings, message, stored, tmp_path):
    with pytest.raises(wm.UserError, match=message):
        wm.import_minari(stored.export_minari(), out=tmp_path / "new", preset="tiny", **settings)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("action", [-1, 2])
def test_an_imported_action_outside_its_space_is_refused(action, tmp_path, untracked):
    h5py = pytest.importorskip("h5py")
    dataset = wm.explore("chain-4", out=tmp_path / "run", explorer="random", preset="tiny", steps=20).export_minari()
    with h5py.File(dataset / "data/main_data.hdf5", "r+") as file:
        file["episode_0/actions"][0] = action
    with pytest.raises(wm.UserError, match=f"episode 0 .* an action holds {action}"):
        wm.import_minari(dataset, out=tmp_path / "new", preset="tiny")


WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["worldmodel", "planners", "tasks", "torch"]))
import numpy as np, onnxruntime
path, observations, goals = json.load(sys.stdin)
session = onnxruntime.InferenceSession(path)
about = json.loads(session.get_modelmeta().custom_metadata_map["about.json"])
state, actions = np.zeros((3, about["state_size"]), np.float32), []
for observation, goal in zip(np.float32(observations), np.float32(goals)):
    action, state = session.run(None, {"observation": [observation] * 3, "state": state, "goal": [goal] * 3})
    actions.append(action[2].tolist())
print(json.dumps(actions))
"""


@pytest.mark.parametrize("robot", ["cartpole", "arm"])
def test_a_goal_policy_acts_alike_in_every_format_and_in_onnxruntime_with_no_torch(robot, request, tmp_path):
    """Cartpole has an RSSM. The arm's state is observed, and its actor aims servos."""
    if robot == "arm":
        run = wm.explore(ARM, out=tmp_path / "arm", preset="tiny", steps=800, env_kwargs={"episode_steps": 50})
    else:
        run = wm.load(request.getfixturevalue("cartpole"))
    state, actions = None, []
    policy = run.adapt(lambda physics, goal: -abs(physics.data.qpos[0] - goal), goals=Box(0, 2, (1,)))
    episode, goals = next(run.episodes()), [[0.2]] * 10 + [[1.5]] * 10
    for observation, goal in zip(episode.observations, goals, strict=False):
        action, state = policy.act(observation, state, goal=goal)
        actions.append(action)
    for _ in range(2):  # an export replaces an earlier one
        path = policy.export(tmp_path / "policy.onnx")
    request = json.dumps([str(path), episode.flat_observations[:20].tolist(), goals])
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], input=request, text=True)
    np.testing.assert_allclose(json.loads(printed), actions, atol=1e-4)
    assert b"site-packages" not in path.read_bytes() and b"torch_export.py" not in path.read_bytes()
    model = mlflow.pyfunc.load_model(policy.export_mlflow()[0])
    given = {"observation": episode.flat_observations[:1], "goal": goals[:1]}
    given["state"] = np.zeros((1, model.metadata.metadata["state_size"]))
    assert model.predict({k: np.float32(v) for k, v in given.items()})["action"][0] == pytest.approx(
        actions[0], abs=1e-4
    )
