import json
import os
import subprocess
import sys

SCRIPT = """
import json, logging, os, sys
before = dict(os.environ)
changes = lambda: sorted(name for name, _ in before.items() ^ os.environ.items())

import worldmodel as wm
found = {"import": changes()}
import gymnasium
gymnasium.make("worldmodel/Chain-v0").reset()
wm.explore
found["names"] = changes()

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
logging.getLogger("mlflow").setLevel(logging.INFO)
before = dict(os.environ)
wm.explore("chain-4", out=sys.argv[1], preset="tiny", explorer="random", steps=20)
found["run"] = [name for name in changes() if name.startswith(("MLFLOW", "GOMP"))]
found["logger"] = logging.getLogger("mlflow").level
print(json.dumps(found))
"""


def test_importing_and_exploring_leave_the_process_as_it_was(tmp_path):
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "MLFLOW_TRACKING_URI") if name in os.environ}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "run"], env=kept | {"HOME": tmp_path})
    assert json.loads(printed) == {"import": [], "names": [], "run": [], "logger": 20}
