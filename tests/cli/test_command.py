import json
import subprocess
import sys

import pytest

from tests.conftest import needs_renderer
from worldmodel.cli import main
from worldmodel.evaluation import filming
from worldmodel.runs.config import Config
from worldmodel.runs.overrides import read_settings
from worldmodel.runs.presets import from_preset

REWARDS = """
import math
import numpy as np

def park(physics):
    print("chatter")
    return -abs(physics.cart_position() - 1)

def raises(physics): return physics.speed()
def nan(physics): return math.nan if physics.time() > 9 else 0
def nothing(physics): pass
def array(physics): return np.zeros(3)
def two(observation, action): return 0
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    (tmp_path / "tasks.py").write_text(REWARDS)

    def run(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


def test_adapt_evaluate_info_and_list(command, cartpole):
    adapted = command("adapt cartpole --reward swingup tasks.py:park --reward env --episodes 2 --json")["rewards"]
    assert list(adapted) == ["swingup", "park", "env"]
    assert {"mean", "ci95", "returns", "forecast"} <= adapted["park"].keys()
    again = command("evaluate cartpole --reward tasks.py:park --episodes 2 --json")["rewards"]["park"]
    assert again["returns"] == adapted["park"]["returns"]
    assert "mpc" in command("evaluate cartpole --reward swingup --planner mpc --episodes 1")
    assert command("adapt cartpole --reward balance --episodes 0 --json")["rewards"]["balance"]["returns"] == []
    assert {"steps": 2000, "episodes": 2}.items() <= command("info cartpole --json").items()
    assert "002-park" in command("info cartpole")
    assert "balance, env, park, swingup" in command("list")

    (cartpole.parent / "tasks.py").write_text(REWARDS.replace("- 1)", "+ 1)"))
    assert "Adapt to it first" in command("evaluate cartpole --reward tasks.py:park", status=2)


@pytest.mark.usefixtures("untracked")
def test_evaluate_keeps_two_rewards_of_one_name_and_says_that_their_policies_are_old(command, cartpole, tmp_path):
    for name, sign in (("a", ""), ("b", "-")):
        (tmp_path / f"{name}.py").write_text(f"def goal(physics): return {sign}(9 + physics.cart_position())")
        command(f"adapt cartpole --reward {name}.py:goal --at 1000 --episodes 0 --adapt.updates 1")
    line = "evaluate cartpole --reward a.py:goal b.py:goal --episodes 1"
    results = command(f"{line} --json")["rewards"]
    assert results["goal"]["mean"] > 0 > results["goal#2"]["mean"]
    assert "from 1,000 of the run's 2,000 steps" in command(line)


def test_demo(command, monkeypatch):
    monkeypatch.setattr(filming, "_MOST_FRAMES", 3)
    shown = command("demo --preset tiny --steps 1000 --episodes 1")
    assert all(word in shown for word in ("swingup_sparse", "park", "random policy", "worldmodel ui", "report.html"))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("explore dmc/wlker --out new", "walker"),
        ("explore dmc/walker-fly --out new", "run, stand, walk"),
        ("explore Pendulum-v9 --out new", "Pendulum-v1"),
        ("explore dmc/walker --out new --preset huge", "cpu, gpu, tiny"),
        ("explore dmc/walker --out new --explorer curious", "disagreement-novelty, dqn"),
        ("explore --model.unit 3 dmc/walker --out new", "model.units"),
        ("explore dmc/walker --out new --step 3", "steps"),
        ("explore dmc/walker --out new --steps many", "steps cannot be 'many'"),
        ("explore dmc/walker --out new --steps -5", "steps cannot be"),
        ("explore dmc/walker --out new --config none.yaml", "none.yaml"),
        ("explore dmc/walker --out new --explorer random --task-weight 1", "cannot follow a reward"),
        ("explore dmc/walker --out new --explorer dqn", "These work here: disagreement-novelty, "),
        ("explore dmc/walker --out new --explorer count", "needs countable observations"),
        ("explore CartPole-v1 --out new --explorer go-explore", "needs snapshots"),
        ("explore chain-5 --out new --explorer rnd --learner tabular", "It has: dqn, imagination"),
        ("explore dmc/walker --out new --explorer tasks.py:park", "subclass of worldmodel.Objective"),
        ("explore dmc/walker --out new --explorer rnd --devices 2", "novelty or plan2explore or random"),
        ("explore dmc/walker --out new --nodes 2", "MASTER_ADDR"),
        ("explore dmc/walker --out new --obs pixels --camera top", "side, back"),
        ("explore dmc/walker --out new --obs pixels --size 4", "from 8 to 1024"),
        ("explore chain-5 --out new --obs pixels", "gives no images"),
        ("explore chain-1 --out new", "from 2 to 4096"),
        ("explore Pendulum-v1 --out new --env-kwargs g=3", "must be JSON"),
        ('explore Pendulum-v1 --out new --env-kwargs {"mass":3}', "mass"),
        ("compare chain-5 --out new --explorers count,count", "none twice"),
        ("compare chain-5 dmc/walker --out new --explorers dqn", "needs discrete actions"),
        ("compare chain-5 --out new --explorers dqn --reward walk", "Unknown reward"),
        ("export cartpole", "no policy yet"),
        ("export cartpole --format minari --out new", "walk-v0"),
        ("import none --out new", "neither a Minari dataset"),
        ("explore dmc/walker", "--out"),
        ("info new", "not a run folder"),
        ("adapt cartpole --reward walk", "swingup_sparse"),
        ("adapt cartpole --reward swingup --planner cem", "actor, mpc"),
        ("adapt cartpole --reward swingup --model.units 8", "model.units is fixed"),
        ("adapt cartpole --reward swingup --episodes -1", "episodes cannot be"),
        ("adapt cartpole --reward none.py:park", "none.py"),
        ("adapt cartpole --reward tasks.py:prak", "park"),
        ("adapt cartpole --reward tasks.py:raises", "'raises' raised AttributeError at"),
        ("adapt cartpole --reward swingup tasks.py:nan", "'nan' returned NaN"),
        ("adapt cartpole --reward tasks.py:nothing", "'nothing' returned None"),
        ("adapt cartpole --reward tasks.py:array", "'array' returned an array of shape (3,)"),
        ("adapt cartpole --reward tasks.py:two", "must take (physics)"),
        ("evaluate cartpole --reward swingup", "Adapt to it first"),
    ],
)
def test_a_mistake_is_named_before_any_work(command, cartpole, line, said):
    if "--camera" in line:
        needs_renderer()
    message = command(line, status=2)
    assert said in message
    assert len(message.splitlines()) == 1
    assert not (cartpole.parent / "new").exists()
    assert not (cartpole / "adaptations").exists()


def test_the_printed_config_reads_back(command, tmp_path):
    (tmp_path / "all.yaml").write_text(command("explore --preset gpu --steps=2M --print-config"))
    assert Config().override(read_settings("all.yaml")) == from_preset("gpu").override({"steps": 2_000_000})


def test_help_imports_nothing_heavy():
    script = (
        "import sys, worldmodel.cli; worldmodel.cli.parser.build(); print({'torch', 'mujoco'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
