"""What a run has collected so far, and whether its budget is spent."""

from collections.abc import Sequence

from tasks.episodes import Episode
from worldmodel.nn.team import Team
from worldmodel.replay.store import BULK
from worldmodel.runs.config import Config
from worldmodel.runs.folder import Progress, RunFolder


def is_success(episode: Episode) -> bool:
    """A step paid more than 0; or, where steps only cost, the episode terminated."""
    return bool(episode.step_rewards.max() > 0 or (episode.terminated and episode.step_rewards.sum() < 0))


def is_spent(config: Config, progress: Progress) -> bool:
    out_of_episodes = config.episodes is not None and progress.episodes >= config.episodes
    return progress.steps >= config.steps or out_of_episodes or (config.stop_at_success and progress.succeeded)


class Ledger:
    """Every rank counts all ranks' episodes, and the first alone writes them.

    An `exact` run goes back to its checkpoint, with the episodes that were `under_way` then, and takes the same
    steps again. Any other keeps every finished episode, and stores those that were left unfinished as they were.
    """

    def __init__(self, folder: RunFolder, team: Team, exact: bool, under_way: Sequence[Episode] = ()) -> None:
        self._team, self._exact = team, exact
        if team.leads:
            store, saved = folder.episodes(), folder.progress().episodes
            if exact:
                store.rewind(saved)
            else:
                finished = {episode.seed for episode in store.read(without=BULK, start=saved)}
                for episode in under_way:
                    if len(episode) and episode.seed not in finished:
                        store.append(episode)
        team.gather(None)  # the others wait for that
        self.store = folder.episodes()
        self.steps = self.actions = self.rounds = self.episodes = 0
        self.succeeded = False
        self.returns: list[float] = []
        """The recorded returns of episodes that ended since this was last cleared."""
        for episode in self.store.read(without=BULK):
            self._add_steps(episode)
            self.episodes += 1
            self.succeeded |= is_success(episode)
        for episode in under_way if exact else ():
            self._add_steps(episode)

    def keep(self, episode: Episode, wait: bool = False) -> None:
        """An episode whose steps are already counted. With `wait`, an exact run may write it later."""
        if self._team.leads:
            self.store.append(episode, wait and self._exact)
        self.episodes += 1
        self.succeeded |= is_success(episode)
        self.returns.append(float(episode.step_rewards.sum()))

    def progress(self, updates: int = 0, under_way: bool = False) -> Progress:
        return Progress(self.steps, self.episodes, updates, self.succeeded, under_way)

    def _add_steps(self, episode: Episode) -> None:
        self.steps += episode.steps
        self.actions += len(episode)
        self.rounds = max(self.rounds, episode.began + len(episode))
