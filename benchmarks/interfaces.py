"""The time and peak memory of every command and public method, on a small walker run and on a large one.

python benchmarks/interfaces.py --work /tmp/interfaces [--repeat runs/walker]

The small run is explored here. The large one repeats its episodes up to 5M steps, ten times the usual budget, so it has
the size of a long run and not the variety.

A command is timed from its start, imports included. A method is timed in a fork of this process, after the imports and
after its setup. Memory is the resident set of the process and all its workers.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import mlflow  # noqa: F401
import own_rewards
import psutil
from provenance import provenance

import worldmodel as wm
from worldmodel.api import explore, run  # noqa: F401
from worldmodel.runs.checkpoints import read_tensors, write_tensors
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import RunFolder

SMALL_STEPS, LARGE_STEPS = 20_000, 5_000_000
ONCE = {
    "--help": "--help",
    "doctor": "doctor {work}",
    "explore": f"explore dmc/walker --steps {SMALL_STEPS} --out {{work}}/small/run",
    "demo": "demo --out {work}/scratch/demo",
    "compare": "compare chain-10 --explorers random,count --seeds 2 --episodes 200 --out {work}/scratch/compare",
}
"""Commands that read no run."""
COMMANDS = {
    "adapt": "adapt {run} --reward {rewards}:bow --episodes 0",
    "adapt --preset preview": "adapt {run} --reward {rewards}:crawl --episodes 0 --preset preview",
    "adapt --start-from": "adapt {run} --reward {rewards}:kneel --episodes 0 --start-from bow",
    "evaluate": "evaluate {run} --reward {rewards}:bow",
    "evaluate --planner mpc": "evaluate {run} --reward {rewards}:bow --planner mpc --episodes 1",
    "info": "info {run}",
    "list": "list {run}/..",
    "report": "report {run}",
    "export": "export {run}",
    "export --format mlflow": "export {run} --format mlflow",
    "export --format minari": "export {run} --format minari --out {run}/../data-v0",
    "import": "import {run}/../data-v0 --preset tiny --collect.actions_per_update 1000 --out {work}/scratch/{size}",
    "ui": "ui {run} --port {port}",
    "explore, finished": "explore dmc/walker --out {run}",
    "explore, 2k steps further": "explore dmc/walker --out {run} --steps {further}",
}
"""In this order, since some need what others wrote. `import` fits next to no model, and so shows the reading."""
_POLICY = "policy = run.policy(bow)"
_EPISODE = "model, episode = run.model, next(run.episodes()); latents = model.encode(episode)"
METHODS = {
    "wm.make_env('dmc/walker')": "",
    "wm.load(run.path)": "",
    "run.info()": "",
    "run.metrics()": "",
    "run.coverage()": "",
    "sum(1 for _ in run.episodes())": "",
    "run.relabel('walk')": "",
    "run.relabel(low)": "",
    "run.model": "",
    "episode.observations, episode.actions": "episode = next(run.episodes())",
    "model.encode(episode)": _EPISODE,
    "model.imagine(latents[0], episode.unit_actions)": _EPISODE,
    "model.decode(latents)": _EPISODE,
    "model.disagreement(latents[:-1], episode.unit_actions)": _EPISODE,
    "run.policy(bow)": "",
    "[policy.act(observation) for _ in range(1000)]": f"{_POLICY}; observation = next(run.episodes()).observations[0]",
    "policy.evaluate()": _POLICY,
    "policy.random_baseline()": _POLICY,
    "policy.video()": _POLICY,
    "policy.export_onnx()": _POLICY,
    "run.imagined_env(low)": "",
    "run.adapt(at_height, goals=[[0.5], [1.0]])": "",
}
"""Each with its setup. The other methods are what the commands above call, and add nothing to them."""


def low(observation, action, next_observation):
    return -next_observation["height"]


def at_height(observation, action, next_observation, goal):
    return -abs(next_observation["height"] - goal[0])


def enlarge(source, target):
    """A run whose episodes are those of `source`, again and again, with their clocks moved on."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("episodes", "adaptations", "model-*", "mlflow*"))
    folder, original = RunFolder(target), RunFolder(source)
    saved, store = original.progress(), EpisodeStore(target / "episodes", folder.spaces)
    episodes = list(original.episodes().read())
    rounds = max(each.began + len(each) for each in episodes)
    for turn in range(repeats := LARGE_STEPS // saved.steps):
        for each in episodes:
            store.append(
                dataclasses.replace(each, clock=each.clock + turn * saved.steps, began=each.began + turn * rounds)
            )
    progress = saved._replace(steps=repeats * saved.steps, episodes=len(store))
    write_tensors(folder.checkpoint, read_tensors(folder.checkpoint), progress)
    folder.update_manifest(config=folder.manifest["config"] | {"steps": progress.steps})


def watch(pid, is_done):
    """The peak memory in MB and the processor's seconds, of a process and its workers."""
    root, peak, seconds = psutil.Process(pid), 0, {}
    while not is_done():
        with suppress(psutil.Error):
            tree = [root, *root.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in tree))
            seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in tree}
        time.sleep(0.05)
    return {"peak_mb": round(peak / 1e6), "cpu_seconds": round(sum(seconds.values()), 2)}


def command(line, port):
    def answers():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1).status == 200

    began, serves = time.perf_counter(), line.startswith("ui")
    process = psutil.Popen([sys.executable, "-m", "worldmodel", *line.split()], stdout=subprocess.DEVNULL)
    used = watch(process.pid, lambda: process.poll() is not None or (serves and answers()))
    seconds = time.perf_counter() - began
    if process.poll() is None:
        for each in (*process.children(recursive=True), process):
            each.kill()
    elif process.returncode:
        raise SystemExit(f"worldmodel {line} failed.")
    return {"seconds": round(seconds, 2)} | used


def method(call, setup, path):
    def child():
        names = {"wm": wm, "run": wm.load(path), "bow": own_rewards.bow, "low": low, "at_height": at_height}
        exec(setup, names)
        began, before = time.perf_counter(), sum(os.times()[:4])
        eval(call, names)
        theirs.send(
            {"seconds": round(time.perf_counter() - began, 3), "cpu_seconds": round(sum(os.times()[:4]) - before, 2)}
        )
        time.sleep(0.1)  # so that the briefest call's memory is seen

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    used = watch(process.pid, lambda: not process.is_alive())
    if process.exitcode:
        raise SystemExit(f"{call} failed.")
    return used | ours.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the two runs, which needs about 6 GB")
    parser.add_argument("--repeat", type=Path, help="a walker run to make the large one of, in place of the small one")
    parser.add_argument("--only", default="", help="a regular expression for the entries, such as 'large: adapt'")
    arguments = parser.parse_args()
    work, results = arguments.work.resolve(), {}
    work.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(work / "scratch", ignore_errors=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def measure(name, function, *inputs):
        if re.search(arguments.only, name):
            results[name] = function(*inputs)
            print(name, results[name], file=sys.stderr)

    for name, line in ONCE.items():
        measure(f"small: {name}", command, line.format(work=work), port)
    for size in ("small", "large"):
        path = work / size / "run"
        if not any(re.search(arguments.only, f"{size}: {name}") for name in COMMANDS | METHODS):
            continue
        if size == "large" and not path.exists():
            enlarge(arguments.repeat or work / "small/run", path)
        values = {"work": work, "run": path, "size": size, "rewards": own_rewards.__file__, "port": port}
        *reading, (last, further) = COMMANDS.items()
        for name, line in reading:
            measure(f"{size}: {name}", command, line.format(**values), port)
        for call, setup in METHODS.items():
            measure(f"{size}: {call}", method, call, setup, path)
        steps = RunFolder(path).progress().steps + 2000
        measure(f"{size}: {last}", command, further.format(**values, further=steps), port)
    print(json.dumps({"entries": results} | provenance(), indent=2))


if __name__ == "__main__":
    main()
