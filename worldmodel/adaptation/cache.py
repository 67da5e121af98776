"""The encoded replay, kept with the run. A file is named by all that it follows from, so none can be stale."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from tasks.episodes import Episode
from tasks.errors import RunError
from worldmodel.adaptation.dataset import EncodedEpisodes, LatentDataset, encode_episodes
from worldmodel.adaptation.labels import Labels
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import track
from worldmodel.runs.adaptations import writing_beside
from worldmodel.runs.atomic import atomic_file
from worldmodel.runs.checkpoints import digest_of
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import RunFolder, versions

_PREFIX, _KEPT, _PROBED_ACTIONS = "encoded-", 2, 4
_UNREADABLE = (OSError, ValueError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile)


def labelled_replay(
    run: RunFolder, store: EpisodeStore, model: WorldModel, steps: int, labels: Labels, avoids: bool = False
) -> LatentDataset:
    """The episodes that have `labels`, on the model's device."""
    encoded, numbers = encoded_replay(run, store, model, steps)
    return encoded.labelled(
        list(labels.values()), model.device, torch.tensor([each in labels for each in numbers]), avoids
    )


def encoded_replay(
    run: RunFolder, store: EpisodeStore, model: WorldModel, steps: int
) -> tuple[EncodedEpisodes, list[int]]:
    """The episodes as they were at `steps`, and their numbers. The cache changes only how long this takes."""
    path = run.adaptations / f"{_PREFIX}{_key(store, model, steps)}.npz"
    with suppress(*_UNREADABLE), np.load(path, allow_pickle=False) as file:
        parts = (torch.from_numpy(file[name]) for name in EncodedEpisodes._fields)
        return EncodedEpisodes(*parts), file["numbers"].tolist()
    numbers: list[int] = []

    def episodes() -> Iterator[Episode]:
        for number, episode in track(store.numbered(range(store.size), steps, ["snapshots"]), "Encoding", store.size):
            numbers.append(number)
            yield episode

    encoded = encode_episodes(model, episodes())
    with suppress(OSError, RunError), writing_beside(run):  # a full disk, say, only costs the next call its time
        _make_room(path)
        with atomic_file(path) as stream:
            np.savez(stream, numbers=numbers, **{name: each.numpy() for name, each in encoded._asdict().items()})
    return encoded, numbers


def _key(store: EpisodeStore, model: WorldModel, steps: int) -> str:
    """A few encoded states stand for the precision, the processor and the code."""
    first = next(store.read(steps, without=["snapshots"]))
    probe = model.encode(first.until(first.clock[:_PROBED_ACTIONS][-1]))
    facts = [digest_of(model.state_dict() | {"probe": probe}), store.checksums(), steps, versions()]
    return hashlib.sha256(repr([*facts, EncodedEpisodes._fields]).encode()).hexdigest()[:16]


def _make_room(path: Path) -> None:
    others = sorted(path.parent.glob(f"{_PREFIX}*"), key=lambda each: each.stat().st_mtime, reverse=True)
    for file in others[_KEPT - 1 :]:
        file.unlink()
