"""What an explorer found, and the audit of its bonus beside a random policy."""

import statistics
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from planners.model_free.base import Random, play
from tasks.coverage import CellOf, cells_of
from tasks.envs.diagnostics import TV_MAZES
from tasks.envs.recorder import Recorder
from tasks.envs.tv_maze import TV
from tasks.episodes import Episode
from tasks.seeding import SeedStream, episode_seed
from worldmodel.progress import progress
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import BULK

RANDOM_STEPS = 200_000
"""A random baseline is run for at most this many steps."""


@dataclass
class ExplorationStats:
    visits: np.ndarray
    """The step count at which each cell was first reached, in order."""
    steps: int = 0
    first_success: int | None = None
    """The number of the first episode that succeeded, counting from 1."""
    steps_to_success: int | None = None
    returns: list[float] = field(default_factory=list)
    terminated: int = 0
    tv_share: float | None = None
    """In the TV maze, the share of the actions that ended at the TV."""

    @property
    def mean_length(self) -> float:
        return self.steps / max(len(self.returns), 1)

    def coverage_at(self, steps: int | np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(self.visits, steps, side="right"))


def stats(episodes: Iterable[Episode], env_name: str, cell: CellOf | None = None) -> ExplorationStats:
    found, first_visits, at_tv = ExplorationStats(np.empty(0)), dict[Hashable, int](), []
    for episode in episodes:
        cells = cells_of(episode, cell)
        # In reverse, so that each cell keeps its earliest clock. Episodes that ran side by side overlap in time.
        for reached, clock in dict(zip(cells[::-1], episode.clock[::-1].tolist(), strict=True)).items():
            first_visits[reached] = min(clock, first_visits.get(reached, clock))
        found.steps += episode.steps
        found.terminated += episode.terminated
        found.returns.append(float(episode.step_rewards.sum()))
        if found.first_success is None and episode.succeeded:
            found.first_success, found.steps_to_success = len(found.returns), int(episode.clock[-1])
        if env_name.removeprefix("worldmodel:") in TV_MAZES:
            at_tv.append((episode.cells == TV).all(1))
    found.visits = np.sort(np.array(list(first_visits.values()), int))
    found.tv_share = float(np.concatenate(at_tv).mean()) if at_tv else None
    return found


def exploration_stats(context: RunContext, cell: CellOf | None = None) -> ExplorationStats:
    """Of the run's own episodes, without those that it took over."""
    own = context.folder.episodes().read(
        without=["snapshots"] if cell else BULK, start=context.folder.inherited.episodes
    )
    return stats(own, context.env_name, cell)


def random_stats(context: RunContext, steps: int, cell: CellOf | None = None) -> ExplorationStats:
    """Measure uniformly random actions in the run's environment. These steps are neither stored nor learned from."""
    return stats(_random_episodes(context, min(steps, RANDOM_STEPS), needs_images=bool(cell)), context.env_name, cell)


def audit(
    found: ExplorationStats, random: ExplorationStats, curves: list[dict[str, float]]
) -> dict[str, bool | float | None]:
    """Answer the questions to ask before trusting a bonus. An answer is None where its question does not arise."""
    bonus = [abs(row["bonus/mean"]) for row in curves if "bonus/mean" in row]
    quarter = max(len(bonus) // 4, 1)
    early, late = (statistics.fmean(part or [0]) for part in (bonus[:quarter], bonus[-quarter:]))
    steps = min(found.steps, random.steps)
    lives_longer = found.mean_length > 1.5 * random.mean_length
    finds_no_more = found.coverage_at(steps) <= 1.1 * random.coverage_at(steps)
    return {
        "random_succeeds": random.first_success is not None,
        "bonus_late_over_early": late / early if len(bonus) > 1 and early else None,
        "only_stays_alive": bool(lives_longer and finds_no_more) if random.terminated and bonus else None,
    }


def _random_episodes(context: RunContext, steps: int, needs_images: bool) -> Iterator[Episode]:
    config, environment = context.config, context.environment()
    environment = environment if needs_images else environment.unseen()
    recorder = Recorder(environment, config.repeat, config.collect.episode_limit)
    planner, taken = Random(recorder.spaces), 0
    with closing(recorder), progress("Random baseline", steps) as report:
        while taken < steps:
            seed = episode_seed(config.seed, SeedStream.RANDOM_BASELINE, taken)
            episode = play(recorder, planner, seed, steps - taken)
            episode.clock[:] += taken
            taken += episode.steps
            report(min(taken, steps))
            yield episode
