"""Kill exploring and adapting with SIGKILL at random moments, a third of them in a write, and resume.

    python benchmarks/faults.py [--kills 50]

Every run must end with the unbroken run's checkpoints, episodes and policy, and one MLflow point for each logged step.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from provenance import provenance

from worldmodel.api.explore import explore
from worldmodel.tracking.backend import quiet_mlflow
from worldmodel.training import trainer

SETTINGS = {"preset": "tiny", "steps": 2400, "save.every": 300, "collect.episode_limit": 220, "collect.prefill": 200}


def in_child(work):
    """Its exit status, or minus its signal. Forked, so that torch and MLflow are imported once for all runs."""
    if not (child := os.fork()):
        try:
            sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
            work()
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run(out, after_seconds=None, at_write=None):
    def work():
        if after_seconds is not None:
            threading.Timer(after_seconds, die).start()
        if at_write is not None:
            writes, fsync = iter(range(at_write)), os.fsync

            def torn(descriptor):
                if next(writes, None) is None:
                    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                    die()
                fsync(descriptor)

            os.fsync = torn
        trainer._MOST_SECONDS_UNSAVED = 0.1  # so that so short an adaptation has checkpoints too
        explored = explore("dmc/reacher", out=out, **SETTINGS)
        if not explored.info()["adaptations"]:
            explored.adapt("easy", shots=2)
        explored.policy("easy", shots=2).evaluate(1)

    return in_child(work)


def digest(out):
    files = sorted(
        [
            *out.glob("checkpoints/*.safetensors"),
            *out.glob("episodes/*.npz"),
            *out.glob("adaptations/0*/policy.safetensors"),
        ]
    )
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def check_mlflow(out):
    from mlflow import MlflowClient

    note = json.loads((out / "mlflow.json").read_text())
    points = MlflowClient(note["tracking_uri"]).get_metric_history(note["run_id"], "updates")
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert sorted(point.step for point in points) == [row["steps"] for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    kills, draw, outcomes = parser.parse_args().kills, random.Random(0), []
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    import torch._dynamo  # noqa: F401

    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        assert run(Path(folder, "first")) == 0  # which also makes the store
        began = time.perf_counter()
        unbroken = Path(folder, "unbroken")
        assert run(unbroken) == 0
        seconds, tries = time.perf_counter() - began, 0
        while len(outcomes) < kills:
            out, writing, tries = Path(folder, str(tries)), len(outcomes) % 3 == 0, tries + 1
            moment = {"at_write": draw.randrange(40)} if writing else {"after_seconds": draw.uniform(0, seconds)}
            if run(out, **moment) == -signal.SIGKILL:  # else it ended first
                adapting = any(out.glob("adaptations/unfinished-*"))
                same = run(out) == 0 and digest(out) == digest(unbroken)
                outcomes.append((writing, adapting, same, in_child(lambda out=out: check_mlflow(out)) == 0))
                print(len(outcomes), moment, outcomes[-1], file=sys.stderr)
    counts = dict(
        zip(
            ("in_a_write", "while_adapting", "identical", "logged_once"),
            map(sum, zip(*outcomes, strict=True)),
            strict=True,
        )
    )
    print(json.dumps({"kills": kills} | counts | provenance(), indent=2))


if __name__ == "__main__":
    with quiet_mlflow():
        main()
