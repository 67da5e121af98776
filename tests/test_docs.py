"""The guide's Python, as written, at the tiny size."""

import re
from functools import partial
from pathlib import Path

import worldmodel as wm


def test_the_guides_python_runs(tmp_path, monkeypatch):
    guide = (Path(__file__).parent.parent / "docs/guide.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wm, "explore", partial(wm.explore, preset="tiny"))
    code = "\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL))
    names = {}
    exec(code.replace("200_000", "2000").replace("episodes=10", "episodes=1"), names)
    assert (len(names["episode"].observations), len(names["rewards"]), names["action"].shape) == (501, 500, (6,))
    assert names["run"].relabel(names["low"])[0].max() < 0
