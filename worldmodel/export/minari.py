"""Episodes to and from Minari datasets. Minari is an optional extra."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from tasks.coverage import Grid
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.spaces.observations import Spaces, flattener
from tasks.spaces.serialise import Space
from worldmodel.runs.atomic import check_folder, staged

_OURS = "worldmodel"


class Dataset(NamedTuple):
    name: str
    spaces: Spaces
    action_repeat: int
    source: Any


def check_target(folder: Path) -> None:
    _minari()
    if not re.fullmatch(r"[\w-]+-v\d+", folder.name):
        raise UserError(f"A Minari dataset's folder is named as its id, such as walk-v0, not {folder.name!r}.")
    check_folder(folder, ("data/main_data.hdf5", "data/metadata.json"))


def write(folder: Path, labelled: Iterable[tuple[Episode, np.ndarray]], spaces: Spaces, action_repeat: int) -> Path:
    """One of the dataset's steps is one action, with its reward summed over the steps that it was held for."""
    minari = _minari()
    with staged(folder) as draft:
        draft.mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            draft / "data", spaces.observation, spaces.action, jpeg_encoding=False
        )
        unfinished = []
        for number, (episode, rewards) in enumerate(labelled):
            if not (episode.terminated or episode.truncated):  # to Minari every episode has ended
                unfinished.append(number)
            last = np.arange(len(episode)) == len(episode) - 1
            buffer = minari.data_collector.EpisodeBuffer(
                seed=episode.seed,
                observations=_stacked(spaces.observation, episode.observations),
                actions=_stacked(spaces.action, episode.actions),
                rewards=rewards,
                terminations=last & episode.terminated,
                truncations=last & (not episode.terminated),
                infos={},
            )
            storage.update_episodes([buffer])
        # Minari sorts a Dict's keys, and so would change the order of the flat values.
        ours = {"spaces": spaces.describe(), "action_repeat": action_repeat, "unfinished": unfinished}
        storage.update_metadata({"dataset_id": folder.name, "minari_version": minari.__version__, _OURS: ours})
    return folder.resolve()


def open_dataset(name: str | Path) -> Dataset:
    """Open a dataset's folder, or the id of a local one. Nothing is imported or downloaded."""
    minari = _minari()
    folder = Path(name) if Path(name).exists() else minari.storage.get_dataset_path(str(name))
    data = folder / "data" if (folder / "data").is_dir() else folder
    try:
        # Where a space is not stated, Minari would import and make the environment that the dataset names.
        stated = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
        if missing := {"observation_space", "action_space"} - stated.keys():
            raise UserError(
                f"The dataset {name} does not state its {' or '.join(sorted(missing))}, and reading a dataset never "
                "imports its environment. Add the spaces to its metadata.json."
            )
        source = minari.MinariDataset(data)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} is neither a Minari dataset's folder nor a local dataset's id: {error}") from error
    ours = source.storage.metadata.get(_OURS)
    spaces = Spaces.from_description(ours["spaces"]) if ours else Spaces(source.observation_space, source.action_space)
    return Dataset(source.id, spaces, ours["action_repeat"] if ours else 1, source)


def read(dataset: Dataset) -> Iterator[Episode]:
    spaces, grid, repeat, clock = dataset.spaces, Grid(dataset.spaces, None), dataset.action_repeat, 0
    unfinished = dataset.source.storage.metadata.get(_OURS, {}).get("unfinished", ())
    for data in dataset.source.iterate_episodes():
        if not (count := len(data)):
            continue
        observed = iterate(batch_space(spaces.observation, count + 1), data.observations)
        taken = list(iterate(batch_space(spaces.action, count), data.actions))
        check = flattener(spaces.action, f"In episode {data.id} of {dataset.name}, an action")
        for action in taken:  # Gymnasium would read -1 as the last class
            check(action)
        flat = np.stack([spaces.flatten(each) for each in observed])
        actions = np.stack([spaces.actions.to_unit(each) for each in taken])
        problem = next(filter(None, map(spaces.not_finite, flat)), None) or (np.isnan(actions).any() and "a NaN action")
        if problem:
            raise UserError(f"Episode {data.id} of {dataset.name} has {problem}.")
        # The steps within a held action are not in the dataset. The first is taken to arrive, and the rest to stay.
        (vector, frames), ends = spaces.split(flat), repeat * np.arange(1, count + 1)
        rewards = np.zeros(ends[-1])
        rewards[ends - repeat] = data.rewards
        yield Episode(
            spaces,
            step_observations=np.concatenate([vector[:1], vector[1:].repeat(repeat, 0)]),
            frames=frames,
            step_rewards=rewards,
            snapshots=np.empty((len(rewards), 0)),
            unit_actions=actions.clip(-1, 1),
            ends=ends,
            clock=clock + ends,
            cells=np.array([grid.cell(row) for row in flat[1:]], np.int32),
            scene={},
            terminated=bool(data.terminations[-1]),
            truncated=bool(data.truncations[-1]) and data.id not in unfinished,
            began=clock // repeat,
        )
        clock += len(rewards)


def _stacked(space: Space, items: Any) -> Any:
    empty: Any = create_empty_array(space, len(items))
    return concatenate(space, items, empty)


def _minari() -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError as error:
        raise UserError('Minari datasets need an extra: pip install "minari[hdf5]".') from error
    return minari
