"""Explore against a real MLflow server on localhost: undisturbed, stopped and restarted, and never answering.

python benchmarks/outage.py
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from provenance import provenance

from worldmodel.runs.folder import RunFolder, mlflow_location
from worldmodel.tracking.backend import quiet_mlflow

STEPS = 200_000


@contextlib.contextmanager
def server(folder, port):
    code = f"from worldmodel.tracking.store import serve; serve('sqlite:///{folder}/server.db', {port})"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, start_new_session=True, **quiet) as process:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert process.poll() is None
                time.sleep(0.2)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def start(out, port, steps=STEPS):
    flags = f"explore dmc/cartpole --preset tiny --steps {steps} --save.every 20k --save.log_every 4k --out".split()
    variables = os.environ | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    return subprocess.Popen([sys.executable, "-m", "worldmodel", *flags, out], env=variables, stdout=subprocess.DEVNULL)


def timed(out, port, steps):
    began = time.perf_counter()
    assert start(out, port, steps).wait() == 0
    return time.perf_counter() - began


def training_seconds(out):
    return sum(4000 / row["speed/steps_per_second"] for row in RunFolder(out).read_metrics())


def main():
    from mlflow import MlflowClient

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with server(folder, port):
            timed(folder / "calm", port, STEPS)
            short = timed(folder / "short", port, 4000)
            disturbed = start(folder / "disturbed", port)
            while len(RunFolder(folder / "disturbed").read_metrics()) < 8:
                time.sleep(0.5)
        time.sleep(10)
        with server(folder, port):
            restarted_in_time = disturbed.poll() is None
            assert disturbed.wait() == 0
            run_id = mlflow_location(folder / "disturbed")["run_id"]
            points = MlflowClient(f"http://127.0.0.1:{port}").get_metric_history(run_id, "updates")
        with socket.create_server(("127.0.0.1", 0)) as silent:
            unanswered = timed(folder / "silent", silent.getsockname()[1], 4000)
        steps = [row["steps"] for row in RunFolder(folder / "disturbed").read_metrics()]
        result = {
            "restarted_during_the_run": restarted_in_time,
            "points": len(steps),
            "each_arrived_once": sorted(point.step for point in points) == steps,
            "training_time_ratio": training_seconds(folder / "disturbed") / training_seconds(folder / "calm"),
            "seconds_lost_to_a_silent_server": unanswered - short,
        }
    print(json.dumps(result | provenance(), indent=2))


if __name__ == "__main__":
    with quiet_mlflow():
        main()
