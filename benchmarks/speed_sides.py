"""The two sides of speed.py: each library's own training loop, with a stopwatch around its update."""

import json
import os
import resource
import sys
import time

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from tasks.physics import rendering
from tasks.workers import available_cores
from worldmodel.runs.presets import from_preset

ACTION_REPEAT = 2
SHAPES = {
    "cpu": {"cpu_block": 25, "settings": {}},
    "pixels": {  # the defaults for images, but the random start is short, because software rendering is slow
        "cpu_block": 34,
        "settings": {"obs": "pixels", "size": 64, "train": {"batch": 32, "length": 16}}
        | {"collect": {"actions_per_update": 10, "prefill": 800}},
    },
    "large": {
        "cpu_block": 1,
        "settings": {
            "train": {"batch": 16, "length": 64},
            "model": {"units": 512, "recurrent": 512, "ensemble_units": 512},
            "actor": {"units": 512, "horizon": 15},
        },
    },
}


def config_for(shape):
    """SheepRL imagines from every replayed state, so we do too, although the preset takes fewer."""
    config = from_preset("cpu").override(SHAPES[shape]["settings"])
    actor = {"units": config.actor.units, "horizon": config.actor.horizon}
    actor["starts"] = config.train.batch * config.train.length
    adapt = {"actor": actor, "reward_batch": actor["starts"], "values": "imagined"}
    return config.override({"explorer": "disagreement", "actor": actor, "adapt": adapt})


class Stopwatch:
    """Times updates. After the warm-up, and after each block, it reports and waits for its turn."""

    def __init__(self, block, steps_per_update):
        self.block, self.steps_per_update = block, steps_per_update
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self.facts, self.left, self.warm = {}, 5 if block > 1 else 2, False
        self.busy = self.resumed = 0
        self.helpers = []
        """Other processes that learn, whose memory counts too."""

    def time(self, update):
        began = time.perf_counter()
        update()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.facts.setdefault("first_update_seconds", now - began)  # it includes compiling
        self.busy += now - began
        self.left -= 1
        if self.left:
            return
        timings = {
            "steps_per_second": self.block * self.steps_per_update / (now - self.resumed),
            "ms_per_update": self.busy / self.block * 1e3,
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            + sum(each.memory_info().rss for each in self.helpers) / 2**20,
        }
        print(json.dumps(timings if self.warm else self.facts), file=self.reports, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.left, self.warm, self.busy, self.resumed = self.block, True, 0, time.perf_counter()


def count(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def ours(config, stopwatch, with_task):
    import worldmodel
    from worldmodel.adaptation.task_policy import TaskPolicy
    from worldmodel.core.nn import compute
    from worldmodel.exploration import plan2explore, train
    from worldmodel.exploration.side_by_side import SideBySide

    class Timed(plan2explore.Plan2Explore):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            parts = [self.learner.model, self.explorer.planner.actor, self.explorer.planner.critics]
            if with_task:
                # One step of the reward head, then one of the task's actor and critic, as a second explorer would take.
                self.task = TaskPolicy(self.agent.model, config.adapt)
                parts += [self.task.reward.head, self.task.policy.actor, self.task.policy.critics]
                self.explorer.parts = lambda: {"explorer": self.explorer.planner, "task": self.task.policy}
                self.learners.jobs = self.jobs()
            stopwatch.facts["parameters"] = count(*parts)

        def count_arithmetic(self):
            """Of a second update, eagerly and in this process."""
            spread, self.learners = self.learners, SideBySide(self.jobs(), self.device, 0, 0)
            with compute.uncompiled():
                self.update()
                with FlopCounterMode(display=False) as counter:
                    self.update()
            self.learners = spread
            stopwatch.facts["gflop_per_update"] = counter.get_total_flops() / 1e9

        def learn(self):
            if not self.updates:
                self.count_arithmetic()
                stopwatch.helpers = [psutil.Process(each._process.pid) for each in self.learners._workers.values()]
            stopwatch.time(self.learn_within_block)

        def learn_within_block(self):
            super().learn()
            if stopwatch.left == 1:  # or the model's worker would finish its update while the clock is stopped
                self._wait_for_model()

        def explore(self):
            # As in SheepRL, the random steps at the start earn no updates.
            if self.episode_log.steps < config.collect.prefill:
                self.episode_log.actions = 0
            super().explore()

    train.Plan2Explore = Timed
    settings = config.flat() | {"steps": 200_000, "action_repeat": ACTION_REPEAT}
    worldmodel.explore("dmc/walker-walk", out=f"run-{with_task}", preset="cpu", **settings)


def sheeprl(config, stopwatch, precision):
    from sheeprl import cli
    from sheeprl.algos.p2e_dv3 import p2e_dv3_exploration as algorithm

    train, units, pixels = algorithm.train, config.model.units, config.obs == "pixels"

    def timed(*arguments, **named):
        if "parameters" not in stopwatch.facts:
            critics = [critic["module"] for critic in named["critics_exploration"].values()]
            parts = [*arguments[1:4], named["ensembles"], named["actor_exploration"], *critics]
            stopwatch.facts["parameters"] = count(*parts)
        stopwatch.time(lambda: train(*arguments, **named))

    algorithm.train = timed
    world_model = {
        "stochastic_size": 4,
        "discrete_size": 6,
        "recurrent_model.recurrent_state_size": config.model.recurrent,
        # Its GRU has more weights than our cell, so these three are narrower, which evens the counts.
        "recurrent_model.dense_units": units // 2,
        "transition_model.hidden_size": units // 4,
        "representation_model.hidden_size": units // 4,
        "encoder.cnn_channels_multiplier": 6,  # which evens the counts with pictures
        "encoder.mlp_layers": config.model.coder_layers,
        "observation_model.mlp_layers": config.model.coder_layers,
        "discount_model.mlp_layers": 1,
        "discount_model.dense_units": units // 4,
        "reward_model.bins": 15,  # its default of 255 would add a quarter to its weights, and slow it
    }
    algo = {
        "dense_units": units,
        "mlp_layers": 2,
        "critic.bins": 15,
        "ensembles.n": config.model.ensemble_members,
        "ensembles.dense_units": config.model.ensemble_units,
        "critics_exploration.extrinsic.weight": 0,
        "per_rank_batch_size": config.train.batch,
        "per_rank_sequence_length": config.train.length,
        "horizon": config.actor.horizon,
        "replay_ratio": 1 / config.collect.actions_per_update,
        "learning_starts": config.collect.prefill // ACTION_REPEAT,
        **{f"cnn_keys.{part}": "[rgb]" if pixels else "[]" for part in ("encoder", "decoder")},
        **{f"mlp_keys.{part}": "[]" if pixels else "[state]" for part in ("encoder", "decoder")},
        **{f"world_model.{name}": value for name, value in world_model.items()},
    }
    settings = {
        "exp": "p2e_dv3_exploration",
        "env": "dmc",
        "env.num_envs": config.collect.envs,
        "env.action_repeat": ACTION_REPEAT,
        "env.wrapper.from_pixels": pixels,
        "env.wrapper.from_vectors": not pixels,
        "env.capture_video": False,
        "num_threads": min(available_cores(), 4),
        "fabric.precision": precision,
        "fabric.accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "buffer.memmap": False,
        "metric.log_level": 0,
        **{f"algo.{name}": value for name, value in algo.items()},
    }
    sys.argv[1:] = [f"{name}={value}" for name, value in settings.items()]
    with rendering.on_demand():
        cli.run()


if __name__ == "__main__":
    side, shape, block = sys.argv[1:]
    config = config_for(shape)
    stopwatch = Stopwatch(int(block), config.collect.actions_per_update * ACTION_REPEAT)
    if side.startswith("ours"):
        ours(config, stopwatch, with_task=side == "ours-with-task")
    else:
        sheeprl(config, stopwatch, side.removeprefix("sheeprl-"))
