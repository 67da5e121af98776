"""The cache of encoded episodes, samples, previews, `start_from`, and the model that policies share."""

import json
import shutil

import numpy as np
import pytest

import worldmodel as wm
from tests.environments import Slider, near
from tests.learners import same
from worldmodel.adaptation import cache
from worldmodel.adaptation.labels import label_episodes
from worldmodel.adaptation.task import Task
from worldmodel.cli import main
from worldmodel.runs.checkpoints import read_tensors

pytestmark = pytest.mark.usefixtures("untracked")
BRIEF = {"adapt": {"updates": 2, "reward_updates": 4}}


def rightwards(observation, action, next_observation):
    return next_observation[0]


@pytest.fixture
def run(slider, tmp_path):
    return wm.load(shutil.copytree(slider.path, tmp_path / "run", ignore=shutil.ignore_patterns("adaptations")), Slider)


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], cache.encode_episodes
    monkeypatch.setattr(cache, "encode_episodes", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


def weights(policy):
    return read_tensors(policy.path / "policy.safetensors")


def test_the_cache_changes_no_policy_whether_it_is_used_copied_damaged_or_deleted(run, encodings, tmp_path):
    expected = weights(run.adapt("env", **BRIEF))
    copy = wm.load(shutil.copytree(run.path, tmp_path / "copy", copy_function=shutil.copy))
    assert same(weights(copy.adapt("env", **BRIEF)), expected) and len(encodings) == 1
    (file,) = run.path.glob("adaptations/encoded-*")
    content, middle = file.read_bytes(), file.stat().st_size // 2
    for count, damaged in enumerate([content[:middle] + b"flaw" + content[middle + 4 :], content[:99], b"", None], 2):
        file.unlink() if damaged is None else file.write_bytes(damaged)
        assert same(weights(run.adapt("env", **BRIEF)), expected)
        assert len(encodings) == count and file.read_bytes() == content


def test_the_cache_follows_the_model_the_precision_and_the_episodes_and_stays_small(run, encodings):
    for options in ({}, {"at": 1000}, {"at": 2000}, {"compute": {"precision": "bfloat16"}}):
        run.adapt("env", **BRIEF, **options)
    assert len(encodings) == 4 and len(list(run.path.glob("adaptations/encoded-*"))) == 2
    run.adapt("env", **BRIEF)
    last = max(run.path.glob("episodes/*.npz"))
    arrays = dict(np.load(last))
    np.savez(last, **arrays | {"unit_actions": -arrays["unit_actions"]})
    run.adapt("env", **BRIEF)
    assert len(encodings) == 6


def test_a_cache_that_cannot_be_written_is_done_without(run, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    run.adapt("env", **BRIEF)
    assert not list(run.path.glob("adaptations/encoded-*"))


def test_a_sample_is_spread_over_the_run_and_grows_for_a_rare_reward(run):
    context, whole = run.context, run.relabel("env")

    def sample(reward):
        return label_episodes(context, context.folder.episodes(), [context.reward(reward)], run.config, share=0.25)

    common = sample("env")
    assert len(common) == pytest.approx(len(whole) / 4, abs=2) and np.diff(list(common)).max() < 9
    assert len({number % run.config.collect.envs for number in common}) == run.config.collect.envs
    assert all(np.array_equal(labels[:, 0], whole[number]) for number, labels in common.items())
    seen = list(run.episodes())[101].observations[1, 0]
    assert len(sample(lambda before, action, after: after[0] == seen)) == len(whole)


def test_a_sample_keeps_each_state_with_its_reward(run):
    policy = run.adapt(near(1), adapt={"sample": 1500, "updates": 1})
    assert policy.forecast.rewarded_actions / policy.forecast.rewarded_share == pytest.approx(1500, abs=40)
    assert policy.forecast.reward_error < 0.2


def test_a_preview_is_usable_and_another_reward_goes_on_from_it(run):
    preview = run.adapt(near(1), preset="preview")
    assert preview.evaluate().mean > -8 and preview.summary(None)["preview"]

    def scaled(observation, action, next_observation):
        return 1000 - 50 * abs(next_observation[0] - 0.8)

    barely = run.adapt([scaled, near(0.8)], start_from=preview, adapt={"updates": 1, "reward_updates": 20})
    assert barely["closeness"].evaluate().mean > -10 > run.adapt(near(0.8), adapt={"updates": 1}).evaluate().mean
    assert barely["scaled"].forecast.reward_error < 0.5
    opposite = run.adapt(near(-0.5), start_from=preview)
    assert opposite.evaluate().mean > -7 and opposite.summary(None)["preview"]
    policy = run.adapt(near(0.6), start_from=preview)
    assert policy.evaluate().mean > -7 and not policy.summary(None)["preview"]
    hasty, usual = (each._folder.record["settings"] for each in (preview, policy))
    assert hasty["adapt.actor.discount"] < usual["adapt.actor.discount"] == run.config.adapt.actor.discount


def test_only_a_full_adaptation_to_one_reward_is_compiled_unless_that_is_asked_for(run):
    run.config = run.config.override({"compute.compile": True})

    def compiles(rewards, preset=None, **given):
        return run._adapt_configs(Task([None] * rewards), preset, given, None, None)[0].compute.compile

    assert compiles(1) and not compiles(3) and not compiles(1, "preview")
    assert compiles(3, **{"compute.compile": True})


def test_the_command_previews_and_starts_from_a_name_or_a_folder(run, capsys):
    def adapt(*flags):
        line = ["adapt", str(run.path), "--reward", f"{__file__}:rightwards", "--episodes", "0", "--json"]
        assert main([*line, "--adapt.updates", "2", "--adapt.reward_updates", "40", *flags]) == 0
        path = json.loads(capsys.readouterr().out)["rewards"]["rightwards"]["path"]
        return path, json.loads((run.path / path / "adaptation.json").read_text())

    path, first = adapt("--preset", "preview")
    second = adapt("--start-from", f"{__file__}:rightwards")[1]
    assert first["preview"] and second["start_from"] == first["id"]
    assert adapt("--start-from", "rightwards")[1]["start_from"] == second["id"]
    assert adapt("--start-from", path)[1]["start_from"] == first["id"]


def test_what_cannot_be_started_from_is_refused_before_any_work(run, cartpole):
    policy, foreign = run.adapt("env", **BRIEF), wm.load(cartpole).adapt("env", **BRIEF)
    for options, message in (
        ({"start_from": "walk"}, "no policy of .* Stored: env"),
        ({"start_from": 3}, "takes a policy"),
        ({"start_from": foreign}, "that run's world model"),
        ({"start_from": policy, "adapt.actor.units": 8}, "trained with adapt.actor.units=32"),
        ({"preset": "prevue"}, "preview"),
    ):
        with pytest.raises(wm.UserError, match=message):
            run.adapt(lambda *_: pytest.fail("relabelled"), **options)


def test_a_start_keeps_its_networks_and_its_label_and_an_older_one_trains_in_full(run):
    narrow = run.adapt("env", shots=1, adapt={"updates": 2, "reward_updates": 40, "actor": {"units": 8}})
    assert run.adapt(near(1), start_from=narrow, **BRIEF).label == "few-shot"
    older = run.adapt("env", at=1000, **BRIEF)
    settings = run.adapt("env", start_from=older)._config.adapt
    assert (settings.reward_updates, settings.actor) == (run.config.adapt.reward_updates, run.config.adapt.actor)


def test_policies_share_one_model_which_outlives_further_exploring(run, tmp_path):
    first, second = (run.adapt(each, **BRIEF) for each in ("env", near(1)))
    (shared,) = run.path.glob("adaptations/shared-model-*")
    assert not [name for each in (first, second) for name in weights(each) if name.startswith("model/")]
    observation = np.float32([0.3])
    wm.explore(Slider, out=run.path, steps=4100)
    moved = wm.load(run.path.rename(tmp_path / "moved"))
    assert moved.policy("env").act(observation)[0] == first.act(observation)[0]

    (moved.path / "adaptations" / shared.name).write_bytes(b"damaged")
    with pytest.raises(wm.UserError, match=rf"{shared.name} is missing or damaged.* at 4000 steps"):
        moved.policy("env")
    moved.adapt(near(0), at=4000, **BRIEF)
    assert moved.policy("env").act(observation)[0] == first.act(observation)[0]
