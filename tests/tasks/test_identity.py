"""An environment is known by what it does, whatever it is called."""

import json
from functools import partial

import numpy as np
import pytest

import worldmodel as wm
from tasks.envs import identity, registry
from tests.environments import Slider
from tests.tasks.test_watching import MODEL, Design, record, servo

BRIEFLY = {"preset": "tiny", "steps": 40, "collect.envs": 1}


class Geared(Slider):
    def __init__(self, gear=1.0, start=0.0, slip=0.0):
        super().__init__()
        self.gear, self.start, self.slip, self.random = gear, start, slip, np.random.default_rng()

    def reset(self, **options):
        return super().reset(**options)[0] + self.start, {}

    def step(self, action):
        return super().step(self.gear * action + self.slip * self.random.normal())


def geared(**settings):
    return registry.resolve(partial(Geared, **settings))


def test_other_dynamics_show_in_a_replay_and_other_starts_in_a_reset():
    known, episodes = identity.identify(geared()), record(geared(), repeat=2, seeds=(3, 4))
    assert identity.differences(geared(), known) == identity.replay_differences(geared(), episodes) == []
    assert identity.differences(geared(start=0.1), known) == ["the first observation after a reset differs"]
    assert identity.differences(geared(gear=2), known) == []
    (found,) = identity.replay_differences(geared(gear=2), episodes)
    assert found.startswith("after step 1 of a stored episode, observation[0] was")


def test_randomness_and_rounding_are_no_difference():
    assert identity.replay_differences(geared(slip=0.1), record(geared(slip=0.1))) == []
    assert identity.replay_differences(geared(gear=1 + 2e-7), record(geared())) == []


def test_a_noisy_rig_is_moved_only_a_few_steps(monkeypatch):
    episodes, steps, step = record(geared(slip=0.1), actions=15), [], Geared.step
    monkeypatch.setattr(Geared, "step", lambda *arguments: steps.append(1) or step(*arguments))
    assert identity.replay_differences(geared(slip=0.1), episodes) == []
    assert len(steps) == 2


def test_another_controller_on_the_same_model_shows_in_a_replay():
    episodes = record(registry.resolve(Design()))
    assert identity.replay_differences(registry.resolve(Design()), episodes) == []
    assert identity.replay_differences(registry.resolve(Design(stepping=servo)), episodes)


@pytest.mark.parametrize("identified", [True, False], ids=["today", "format 1"])
def test_an_edited_model_is_refused_for_relabelling_and_named_for_evaluation(identified, tmp_path):
    file, heavy, model = tmp_path / "cart.xml", tmp_path / "heavy.xml", MODEL.format(integrator="Euler")
    file.write_text(model)
    path = wm.explore(str(file), out=tmp_path / "run", **BRIEFLY).path
    manifest = json.loads((path / "run.json").read_text())
    manifest["env_identity"] = identity.identify(registry.resolve(str(file))) if identified else None
    (path / "run.json").write_text(json.dumps(manifest))

    file.write_text(model.replace("<worldbody>", '<worldbody><light pos="0 0 3"/>'))
    assert wm.load(path, str(file)).relabel(lambda physics: physics.time())[0][0] == pytest.approx(0.06)
    assert wm.load(path, str(file)).context.evaluation_env()[1] is None
    heavy.write_text(model.replace('<geom size=".1"/>', '<geom size=".1" mass="9"/>'))
    with pytest.raises(wm.UserError, match="differs in body_mass" if identified else "no longer gives step 1"):
        wm.load(path, str(heavy)).relabel(lambda physics: 0)
    assert wm.load(path, str(heavy)).context.evaluation_env()[1] == "heavy.xml"


def test_resuming_with_another_lambda_is_refused_and_adapting_takes_no_step(tmp_path, monkeypatch):
    path = wm.explore(lambda: Geared(), out=tmp_path / "run", **BRIEFLY).path
    with pytest.raises(wm.UserError, match="after step 1 of a stored episode"):
        wm.explore(lambda: Geared(gear=2), out=path, steps=60)
    assert wm.load(path, lambda: Geared(gear=2)).context.evaluation_env()[1] == "<lambda>"
    assert wm.explore(lambda: Geared(), out=path, steps=60).info()["steps"] == 60
    monkeypatch.setattr(Geared, "step", None)
    assert wm.load(path, Geared).context.environment().name == "python:<lambda>"


@pytest.mark.parametrize("name", ["os:System-v0", "dmc/trap.py:make", "dmc/robot.xml", "mujoco:robot.xml", "a.py:b"])
def test_a_name_that_would_import_or_read_is_not_known(name):
    assert not registry.is_known(name)
