"""The commands and code of the README, the guides and the notebooks, as written but for their size.

`make` and `pip` lines are what CI and test_install.py run. Several processes are test_scale.py's.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import pytest

import worldmodel as wm
from tests.conftest import needs_renderer
from worldmodel.cli import main
from worldmodel.evaluation import filming
from worldmodel.runs import presets

ROOT = Path(__file__).parents[2]
SMALLER = {
    r"(--steps |steps=)\w+": r"\g<1>400",
    r"(--episodes |episodes=)[1-9]\d*": r"\g<1>2",
    r"(--seeds |--devices )\d+": r"\g<1>1",
    r"seeds=\d+": "seeds=1, jobs=1",
    r"worldmodel (compare|sweep)": r"\g<0> --jobs 1",
}


@pytest.fixture
def small(tmp_path, monkeypatch):
    needs_renderer()
    config = {"collect.prefill": 300, "collect.episode_limit": 200, "adapt.updates": 2, "adapt.reward_updates": 4}
    monkeypatch.setitem(presets.PRESETS, presets.default_preset(), presets.PRESETS["tiny"] | config)
    monkeypatch.setattr(filming, "_MOST_FRAMES", 3)
    monkeypatch.setattr("worldmodel.tracking.backend.serve", lambda uri, port: {"url": uri})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/arm.xml", "docs")


def shrunk(text):
    for pattern, replacement in SMALLER.items():
        text = re.sub(pattern, replacement, text)
    return text


@pytest.mark.parametrize(
    "page",
    ["README", *(f"docs/{name}" for name in ("guide", "environments", "explorers", "robots", "scale", "sharing"))],
)
def test_a_page_runs(page, small):
    blocks, names = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL), {}
    for language, text in blocks:
        if language == "sh":
            for line in re.findall(r"^worldmodel (.*)", shrunk(text), re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
        else:
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
            exec(shrunk(text), names)
    assert list(Path("runs").rglob("latest.safetensors"))


@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_results_display_themselves(notebook, small):
    mpl.use("agg")
    names, shown = {}, []
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            *body, last = shrunk("".join(cell["source"])).splitlines()
            exec("\n".join(body), names)
            shown.append(eval(last, names))
    ours = [each for each in shown if type(each).__module__.startswith("worldmodel")]
    assert ours
    assert all(each._repr_html_().startswith(("<table>", "<img")) for each in ours)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_reference_is_built_from_the_code_and_is_up_to_date(tmp_path):
    assert runpy.run_path(str(ROOT / "docs/make_settings.py"))["page"]() == (ROOT / "docs/settings.md").read_text(
        "utf-8"
    )
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-q", "-d", tmp_path / "site"], cwd=ROOT, check=True
    )
    page = (tmp_path / "site/api/index.html").read_text("utf-8")
    assert [name for name in wm.__all__ if f"worldmodel.{name}" not in page] == []
    assert "with no environment step unless" in page
