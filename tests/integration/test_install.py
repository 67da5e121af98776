"""The main job from an installed copy, away from the checkout, beside the user's own tasks.py, with no GL."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import pathlib, re, gymnasium, worldmodel as wm
from gymnasium.envs.classic_control import PendulumEnv

class Mine(PendulumEnv):
    pass

gymnasium.register("Mine-v0", "__main__:Mine", max_episode_steps=50)
print(wm.__file__)
run = wm.explore(lambda: gymnasium.make("Mine-v0"), out="run", preset="tiny", steps=600, compute={"workers": 1})
print(len(run.adapt(lambda observation, action, after: after[0]).evaluate(episodes=2).returns))

env = wm.make_env("dmc/walker")
env.reset(seed=0)
env.step(env.action_space.sample())
maps = pathlib.Path("/proc/self/maps")
print(re.findall("libGL|libEGL|libOSMesa", maps.read_text()) if maps.exists() else [])
"""


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def install(source, target):
    """Only the project itself is installed: its dependencies are this environment's."""
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-t",
        target,
        source,
    )
    unset = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    return {name: value for name, value in os.environ.items() if name not in unset} | {"PYTHONPATH": str(target)}


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    for package in ("worldmodel", "planners", "tasks"):
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    (tmp_path / "home").mkdir()
    return copy


def test_the_command_from_a_wheel(project, tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
    home, command = tmp_path / "home", tmp_path / "site/bin/worldmodel"
    options = {"env": install(next(project.glob("dist/*.whl")), tmp_path / "site"), "cwd": home}
    (home / "tasks.py").write_text("def park(physics):\n    return -abs(physics.cart_position() - 1)\n")
    call(command, *"explore dmc/cartpole --out run --preset tiny --steps 1k --compute.workers 1".split(), **options)  # noqa: SIM905
    result = call(command, *"adapt run --reward tasks.py:park --episodes 1 --json".split(), **options)  # noqa: SIM905
    assert json.loads(result)["rewards"]["park"]["mean"] < 0

    shadowed = subprocess.run([sys.executable, "-m", "worldmodel", "list"], capture_output=True, text=True, **options)
    assert shadowed.returncode == 2
    assert str(home / "tasks.py") in shadowed.stderr


def test_an_unguarded_script_from_a_git_url(project, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        call("git", *arguments, cwd=project)
    environment = install(f"git+{project.as_uri()}", tmp_path / "site")
    (tmp_path / "home/script.py").write_text(SCRIPT)
    printed = call(sys.executable, "script.py", env=environment, cwd=tmp_path / "home")
    assert printed.split() == [str(tmp_path / "site/worldmodel/__init__.py"), "2", "[]"]
