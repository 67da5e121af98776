"""What a run has collected so far, and whether its budget is spent."""

from collections.abc import Sequence

from tasks.episodes import Episode
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.runs.config import Config
from worldmodel.runs.episode_store import BULK
from worldmodel.runs.folder import Progress, RunFolder


def budget_reached(config: Config, progress: Progress) -> bool:
    out_of_episodes = config.episodes is not None and progress.episodes >= config.episodes
    return progress.steps >= config.steps or out_of_episodes or (config.stop_at_success and progress.succeeded)


class EpisodeLog:
    """Every rank counts all ranks' episodes, and the first alone writes them.

    An `exact` run goes back to its checkpoint, with the episodes that were `under_way` then, and takes the same
    steps again. Any other keeps every finished episode, and stores those that were left unfinished as they were.
    """

    def __init__(
        self, folder: RunFolder, dist: DistributedContext, exact: bool, under_way: Sequence[Episode] = ()
    ) -> None:
        self._dist, self._exact = dist, exact
        if dist.is_global_zero:
            store, saved = folder.episodes(), folder.progress().episodes
            if exact:
                store.rewind(saved)
            else:
                finished = {episode.seed for episode in store.read(without=BULK, start=saved)}
                for episode in under_way:
                    if len(episode) and episode.seed not in finished:
                        store.append(episode)
        dist.gather(None)  # the others wait for that
        self.store = folder.episodes()
        self.steps = self.actions = self.rounds = 0
        self.succeeded = False
        self.returns: list[float] = []
        """The recorded returns of episodes that ended since this was last cleared."""
        self.episodes = folder.inherited.episodes
        for episode in self.store.read(without=BULK, start=self.episodes):
            self.count_steps(episode)
            self.episodes += 1
            self.succeeded |= episode.succeeded
        for episode in under_way if exact else ():
            self.count_steps(episode)

    def keep(self, episode: Episode, wait: bool = False) -> None:
        """Store an episode whose steps are already counted. With `wait`, an exact run may write it later."""
        if self._dist.is_global_zero:
            self.store.append(episode, wait and self._exact)
        self.episodes += 1
        self.succeeded |= episode.succeeded
        self.returns.append(float(episode.step_rewards.sum()))

    def progress(self, updates: int = 0, under_way: bool = False) -> Progress:
        return Progress(self.steps, self.episodes, updates, self.succeeded, under_way)

    def count_steps(self, episode: Episode) -> None:
        self.steps += episode.steps
        self.actions += len(episode)
        self.rounds = max(self.rounds, episode.began + len(episode))
