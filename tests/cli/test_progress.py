from types import SimpleNamespace

import pytest

from worldmodel import progress


@pytest.mark.parametrize(
    ("seconds", "left"),
    [
        ([300, 5, 5, 5], ["4 of 100, 0:08:00 left"]),
        ([1, 1, 1, 300, 5, 5, 5], ["7 of 100, 0:07:45 left"]),
        ([20, 20, 20], ["2 of 100, 0:32:40 left", "3 of 100, 0:32:20 left"]),
    ],
    ids=["compiles at once", "compiles after the prefill", "always slow"],
)
def test_the_time_left_leaves_out_compiling(seconds, left, monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress.progress("Exploring", 100) as report:
        for done, each in enumerate(seconds, 1):
            now += each
            report(done)
    assert capsys.readouterr().err.splitlines() == [f"Exploring: {each}" for each in left]
