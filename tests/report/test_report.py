import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from mlflow import MlflowClient
from PIL import Image

import worldmodel as wm
from tests.conftest import needs, needs_renderer
from tests.environments import Dot
from worldmodel.cli import main
from worldmodel.evaluation import filming

ODD = """<img src=x onerror="alert('$\\a$')">&"""
CHECK = """<script>
const faults = [];
addEventListener("error", event => faults.push(event.message || "a resource"), true);
addEventListener("load", () => document.title = JSON.stringify({
  faults,
  widths: [...document.images].map(image => image.naturalWidth),
  names: [...document.querySelectorAll("h3")].map(heading => heading.textContent),
}));
</script>"""


@pytest.fixture(scope="module")
def reported(explored_cartpole, tmp_path_factory):
    needs_renderer()

    def odd(physics):
        return physics.cart_position() < 1  # </pre><script>alert(1)</script>

    odd.__name__ = f"a{ODD}"
    run = wm.load(shutil.copytree(explored_cartpole, tmp_path_factory.mktemp("report") / "<b>run"))
    for policy in (run.adapt(odd, at=1000), *run.adapt([odd, "balance"]).values()):
        policy.evaluate(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filming, "_MOST_FRAMES", 6)
        return run, run.report()


def test_a_second_report_keeps_the_random_baseline_and_a_damaged_one_is_made_again(cartpole, untracked, monkeypatch):
    run, kept = wm.load(cartpole), cartpole / "report/random-policy.json"
    page = run.report().read_text()
    with monkeypatch.context() as patch:
        patch.setattr("worldmodel.api.report.random_stats", None)
        assert run.report().read_text() == page
    kept.write_text("[")
    assert run.report().read_text() == page


def test_the_page_has_its_parts_in_order_and_is_logged(reported):
    run, path = reported
    page = path.read_text()
    headings = [heading.split()[0] for heading in re.findall("<h2>(.*?)</h2>", page)]
    assert headings == ["Returns", "Coverage", "Return", "Disagreement", "Open-loop", "Where"]
    assert page.count("data:image/gif") == 2
    assert page.count("data:image/png") == 7
    assert "a random policy reached" in page
    assert not re.search("<script|<b>run|<img src=x|https?://", page)
    assert "report.html" in [each.path for each in MlflowClient().list_artifacts(run.info()["mlflow"]["run_id"])]
    assert "<b>run" not in run._repr_html_()
    assert "<img" not in run.policy(f"a{ODD}")._repr_html_()


def test_in_chromium_everything_loads_and_names_stay_text(reported, tmp_path):
    needs(browser := shutil.which("chromium"), "Chromium")
    (tmp_path / "page.html").write_text(reported[1].read_text().replace("<head>", "<head>" + CHECK))
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += ["--enable-logging=stderr", "--dump-dom", (tmp_path / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout)[1]))
    assert seen["faults"] == []
    assert len(seen["widths"]) == 9
    assert 0 not in seen["widths"]
    assert "CONSOLE" not in done.stderr
    assert seen["names"] == [f"a{ODD}", "balance"]


def test_evaluate_saves_a_video(reported, capsys, monkeypatch):
    monkeypatch.setattr(filming, "_MOST_FRAMES", 30)
    assert main(["evaluate", str(reported[0].path), "--reward", "balance", "--episodes", "1", "--video", "--json"]) == 0
    with Image.open(json.loads(capsys.readouterr().out)["rewards"]["balance"]["video"]) as video:
        assert video.size == (240, 180)
        assert video.n_frames > 5


def test_a_run_of_ones_own_pictures_is_reported_without_its_environment(tmp_path, capsys):
    wm.explore(Dot, out=tmp_path / "run", preset="tiny", steps=200).adapt("env")
    assert main(["report", str(tmp_path / "run"), "--json"]) == 0
    page = Path(json.loads(capsys.readouterr().out)["path"]).read_text()
    assert (page.count("--env"), page.count("data:image/gif")) == (2, 1)
