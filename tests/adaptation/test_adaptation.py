import json
import shutil

import numpy as np
import pytest
import torch

import worldmodel as wm
from tasks.envs import dmc
from tests.environments import Slider, near
from tests.learners import same, strike
from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.few_shot import FewShotModule
from worldmodel.runs.checkpoints import read_tensors
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.training import offline


def explored_files(path):
    files = (file for file in path.rglob("*") if file.is_file() and "adaptations" not in file.parts)
    # A copied run gets an MLflow run of its own, which that note names.
    return {file: file.read_bytes() for file in files if file.name != "mlflow.json"}


@pytest.fixture(scope="module")
def right(slider):
    return slider.adapt(near(1))


def test_the_policy_beats_random_actions_and_the_forecast_foresees_it(right):
    evaluation, random = right.evaluate(), right.random_baseline()
    assert random.mean < -15 < -5 < evaluation.mean
    assert evaluation.ci95[0] <= evaluation.mean <= evaluation.ci95[1]
    assert (evaluation.label, len(evaluation.returns)) == ("zero-shot", 10)
    assert right.forecast.expected_return == pytest.approx(evaluation.mean, abs=2)
    assert right.forecast.reward_error < 0.2
    assert right.forecast.warning is None


def test_mpc_solves_it_with_the_policy_and_with_none(slider, right):
    assert slider.policy(near(1), planner="mpc").evaluate(4).mean > -5
    untrained = slider.adapt(near(-1), planner="mpc", adapt={"updates": 0})
    evaluation = untrained.evaluate(4)
    assert evaluation.mean > -7
    assert evaluation.ms_per_action > 0
    assert untrained.forecast.expected_return is None
    with pytest.raises(wm.UserError, match="only --planner mpc"):
        slider.adapt(near(1), adapt={"updates": 0})


def test_zero_shot_takes_no_step_and_leaves_exploration_as_it_was(cartpole, monkeypatch):
    before = explored_files(cartpole)
    monkeypatch.setattr(dmc.SuiteEnv, "step", None)
    policies = wm.load(cartpole).adapt(["balance", lambda physics: physics.cart_position(), lambda physics: 0.0])
    assert list(policies) == ["balance", "lambda", "lambda#2"]
    assert explored_files(cartpole) == before
    assert "never met" in policies["lambda#2"].forecast.warning
    assert "--steps" in policies["lambda#2"].forecast.warning


def test_a_task_is_evaluated_from_its_own_start_states(cartpole):
    policies = wm.load(cartpole).adapt(["balance_sparse", "swingup_sparse"])
    assert policies["balance_sparse"].random_baseline(2).mean > 10 > policies["swingup_sparse"].random_baseline(2).mean


def test_few_shot_keeps_its_episodes_apart_and_says_what_it_is(slider, right):
    before = explored_files(slider.path)
    policy = slider.adapt(near(1), shots=3)
    evaluation = policy.evaluate()
    assert (policy.label, evaluation.label, policy.summary(evaluation)["zero_shot"]) == ("few-shot", "few-shot", False)
    assert evaluation.mean > -5
    assert len(EpisodeStore(policy.path / "episodes", slider.model.spaces)) == 3
    assert explored_files(slider.path) == before
    assert slider.policy(near(1)).label == "zero-shot"
    assert slider.policy(near(1), shots=3).path == policy.path


def test_at_uses_the_model_and_the_data_that_existed_then(slider):
    policy = slider.adapt("env", at="1k", adapt={"updates": 1, "reward_updates": 1})
    kept, stored = read_tensors(slider.path / "checkpoints/model-1000.safetensors"), policy.agent.model.state_dict()
    assert same(stored, kept)
    assert not same(stored, slider.model.state_dict())
    assert policy.forecast.rewarded_actions / policy.forecast.rewarded_share == pytest.approx(1000)
    assert policy.steps == policy.evaluate(1).steps == 1000
    with pytest.raises(wm.UserError, match="Kept: 1000, 2000, 4000"):
        slider.adapt("env", at=3000)


def test_a_task_weight_gives_a_supervised_agent(tmp_path):
    settings = {"task_weight": 1, "bonus_weight": 0, "collect": {"envs": 8, "actions_per_update": 16}}
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=3200, **settings)
    assert np.mean([episode.rewards.sum() for episode in run.episodes()][-8:]) > 20
    assert run.adapt("env").label == "supervised"


def test_a_stored_policy_acts_alike_with_no_replay_and_no_environment(slider, right, tmp_path):
    copy = shutil.copytree(slider.path, tmp_path / "copy", ignore=shutil.ignore_patterns("episodes", "checkpoints"))
    for folder in copy.glob("adaptations/*/"):
        if folder.name != right.path.name:
            shutil.rmtree(folder)
    loaded, observation = wm.load(copy).policy("closeness"), np.float32([0.3])
    assert loaded.act(observation)[0] == right.act(observation)[0]
    assert Slider.action_space.contains(loaded.act(observation)[0])
    with pytest.raises(wm.UserError, match="never imports code"):
        loaded.evaluate()
    with pytest.raises(wm.UserError, match="has 2 values"):
        loaded.act(np.zeros(2))


def test_the_model_can_be_studied(slider):
    episode, model = next(slider.episodes()), slider.model
    latent = model.encode(episode)
    predicted = model.decode(model.imagine(latent[3], episode.unit_actions[3:8]))
    torch.testing.assert_close(predicted, torch.as_tensor(episode.observations[4:9]), atol=0.25, rtol=0)
    assert model.disagreement(latent[:-1], episode.unit_actions).shape == (20,)
    np.testing.assert_allclose(slider.relabel("env")[0], episode.observations[1:, 0], atol=1e-6)


def test_a_run_folder_never_makes_us_import(slider, tmp_path):
    copy = shutil.copytree(slider.path, tmp_path / "copy")
    manifest = json.loads((copy / "run.json").read_text())
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    (copy / "run.json").write_text(json.dumps(manifest | {"env": f"{tmp_path}/trap.py:make"}))
    with pytest.raises(wm.UserError, match="--env"):
        wm.load(copy).adapt("env", shots=1)


def test_few_shot_keeps_the_zero_shot_policy_when_tuning_spoils_it(slider, right, monkeypatch):
    collect = FewShotModule._collect

    def spoil(module, turn):
        if turn:
            module.tuned.policy.actor.network.output.bias.data.fill_(-9)
        collect(module, turn)

    monkeypatch.setattr(FewShotModule, "_collect", spoil)
    policy = slider.adapt(near(1), shots=2)
    assert policy.summary(None)["tuned"] is False
    assert policy.evaluate().returns == right.evaluate().returns


def test_few_shot_takes_the_tuned_policy_when_its_episodes_show_a_gain(slider):
    policy = slider.adapt(near(1), shots=8, adapt={"updates": 1, "reward_updates": 1, "shot_updates": 20})
    assert policy.summary(None)["tuned"] is True
    assert policy.evaluate().mean > -8


def test_adapting_while_exploring_uses_one_checkpoint(tmp_path, monkeypatch, untracked):
    run = wm.explore(Slider, out=tmp_path / "run", preset="tiny", steps=600)
    strike(monkeypatch, offline, "read_tensors", {1: lambda: wm.explore(Slider, out=run.path, steps=800)})
    policy = run.adapt("env", adapt={"updates": 1, "reward_updates": 1})
    assert policy.steps == 800
    assert same(policy.agent.model.state_dict(), read_tensors(run.path / "checkpoints/model-800.safetensors"))


@pytest.mark.parametrize(
    "options",
    [
        {"adapt.reward_batch": "1e10"},
        {"adapt.actor.starts": "1e9"},
        {"adapt.actor.units": "1e6"},
        {"shots": "1e9"},
        {"mpc.samples": "1e9"},
    ],
)
def test_huge_settings_are_refused_at_once(slider, options):
    with pytest.raises(wm.UserError, match=next(iter(options))):
        slider.adapt(lambda *_: pytest.fail("relabelled"), **options)


def test_weights_by_rank_by_hand_give_equal_rewards_equal_chances():
    rows = torch.zeros(4, 1)
    dataset = LatentDataset(rows, rows, torch.tensor([[3.0, 1, 7, 3]]).double(), rows[:, 0], rows[:, 0], rows, 0)
    expected = 1 / torch.tensor([[103.0, 104, 101, 103]]).double()
    torch.testing.assert_close(dataset.weights_by_rank(), expected / expected.sum())
