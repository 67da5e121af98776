"""Which explorers, with which learner, make sense in an environment."""

from typing import Any

from planners.explorers import EXPLORERS, Explorer, Learner, Need, from_objective
from planners.objectives.base import Objective
from tasks.errors import UserError, unknown_name
from tasks.spaces import Spaces
from tasks.user_code import load_object

_LEARNER_NEEDS: dict[Learner, tuple[Need, ...]] = {
    "dqn": ("discrete actions",),
    "tabular": ("discrete actions", "countable observations"),
}


def find(explorer: Any) -> tuple[str, Explorer]:
    """A built-in name, `file.py:Class` or the class. The name of a user's own has a colon, and leads nowhere."""
    if isinstance(explorer, str) and ":" not in explorer:
        if explorer not in EXPLORERS:
            raise unknown_name("explorer", explorer, EXPLORERS, "Your own is given as file.py:Class.")
        return explorer, EXPLORERS[explorer]
    objective = load_object(explorer) if isinstance(explorer, str) else explorer
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise UserError(f"The explorer {explorer!r} must be a subclass of worldmodel.Objective.")
    if missing := objective.__abstractmethods__:
        raise UserError(f"The explorer {objective.__name__} has no {', '.join(missing)} method.")
    return f"python:{objective.__name__}", from_objective(objective)


def choose_learner(name: str, explorer: Explorer, asked: str, spaces: Spaces, snapshots: bool) -> Learner:
    """The learner that was asked for, or with `auto` the explorer's default here."""
    has: dict[Need, bool] = {
        "discrete actions": spaces.actions.discrete,
        "countable observations": spaces.countable,
        "snapshots": snapshots,
    }

    def lacks(each: Explorer, learner: Learner) -> list[Need]:
        return [need for need in (*each.needs, *_LEARNER_NEEDS.get(learner, ())) if not has[need]]

    options = [each for each in _learners(explorer, spaces) if asked in ("auto", each)]
    if not options:
        raise UserError(
            f"The explorer {name} has no {asked} learner. It has: {', '.join(_learners(explorer, spaces))}."
        )
    for learner in options:
        if not lacks(explorer, learner):
            return learner
    fitting = [key for key, each in EXPLORERS.items() if any(not lacks(each, one) for one in _learners(each, spaces))]
    raise UserError(
        f"The explorer {name} needs {' and '.join(dict.fromkeys(lacks(explorer, options[0])))}, which this "
        f"environment does not have. These work here: {', '.join(fitting)}."
    )


def _learners(explorer: Explorer, spaces: Spaces) -> list[Learner]:
    model: list[Learner] = ["imagination"] if explorer.imagination else []
    online_first = spaces.actions.discrete and not explorer.prefers_model
    return [*explorer.online, *model] if online_first else [*model, *explorer.online]
