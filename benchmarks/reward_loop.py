"""How long a second reward takes on an explored walker run, and what the quick ways to it earn.

    git worktree add ../release COMMIT
    python benchmarks/reward_loop.py times runs/walker --against ../release runs/walker-of-release
    python benchmarks/reward_loop.py returns runs/walker

It works on a copy of the run. Each side is timed in a process, after a first reward that is not timed. A run keeps the
settings that it was explored with, so each checkout adapts a run of its own, of as many steps.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from math import inf
from pathlib import Path

from own_rewards import bounce, bow, crawl, kneel, legs_up, moonwalk

import worldmodel as wm


def faster_moonwalk(physics):
    """At 2.5 m/s in place of 1."""
    return moonwalk(physics) * min(max(-physics.horizontal_velocity() / 2.5, 0.4), 1)


def still_bow(physics):
    """Without travelling."""
    return bow(physics) * wm.tolerance(physics.horizontal_velocity(), (-0.2, 0.2), margin=1)


def high_kneel(physics):
    """With the torso above 0.75 m."""
    return kneel(physics) * wm.tolerance(physics.torso_height(), (0.75, inf), margin=0.4)


REWARDS = (moonwalk, crawl, bow, bounce, kneel, legs_up)
CHANGED = {moonwalk: faster_moonwalk, bow: still_bow, kneel: high_kneel}


def timed(run, reward, **options):
    began = time.perf_counter()
    run.adapt(reward, **options)
    return round(time.perf_counter() - began, 2)


def full(run):
    run.adapt(moonwalk, adapt={"updates": 20})
    return {"full": timed(run, faster_moonwalk)}


def times(run):
    seconds = full(run)
    return seconds | {
        "preview": statistics.median(timed(run, each, preset="preview") for each in (crawl, bow, kneel)),
        "start_from": timed(run, moonwalk, start_from="faster_moonwalk"),
        "mpc alone": timed(run, bow, planner="mpc", adapt={"updates": 0}),
    }


def returns(run):
    """The full policies are trained as one batch, unless the run has them already.

    A preview counts for at most its full policy, so that a full one that failed cannot raise their share.
    """

    def earned(policy):
        return round(policy.evaluate().mean, 1)

    stored = {each["reward"] for each in run.info()["adaptations"]}
    if missing := [each for each in (*REWARDS, *CHANGED.values()) if each.__name__ not in stored]:
        run.adapt(missing)
    rows = {each.__name__: {"full": earned(run.policy(each))} for each in (*REWARDS, *CHANGED.values())}
    for old, new in CHANGED.items():
        rows[new.__name__]["start_from"] = earned(run.adapt(new, start_from=old.__name__))
    for each in REWARDS:
        rows[each.__name__]["preview"] = earned(run.adapt(each, preset="preview"))
    share = statistics.fmean(min(row["preview"] / row["full"], 1) for row in rows.values() if "preview" in row)
    return {"returns": rows, "preview over full": round(share, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("times", "returns", "full"))
    parser.add_argument("run", type=Path)
    parser.add_argument("--against", nargs=2, type=Path, help="another checkout and its run, to time in full too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(arguments.run, Path(folder, "run"))
        results = globals()[arguments.measure](wm.load(copy))
    if arguments.against:
        checkout, its_run = arguments.against
        command = [sys.executable, __file__, "full", its_run]
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        results["full, other checkout"] = json.loads(subprocess.check_output(command, env=variables))["full"]
    if arguments.measure != "full":
        from provenance import provenance  # it reads modules that the other checkout may lack

        results |= provenance()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
