"""Refusing, before any work, settings of adapting and planning that could not fit in memory."""

from tasks.errors import UserError
from worldmodel.core.nn.compute import free_memory
from worldmodel.runs.config import Config

MOST_SHOTS = 10_000
_EPISODES_AT_ONCE = 32


def check_sizes(config: Config, rewards: int = 1, shots: int = 0) -> None:
    """The counts of floats are rough, and low, so that only what cannot work is refused."""
    if shots > MOST_SHOTS:
        raise UserError(f"shots cannot be {shots:,}: the limit is {MOST_SHOTS:,}.")
    adapt, actor = config.adapt, config.adapt.actor
    row = 4 * (actor.units + config.model.recurrent)
    floats = {
        "adapt.actor.units": rewards * 15 * actor.units**2,
        "adapt.reward_batch": rewards * adapt.reward_batch * row,
        "adapt.actor.starts and adapt.actor.horizon": rewards * actor.starts * actor.horizon * 3 * row,
    }
    for name, mpc in (("mpc", config.mpc), ("mpc_alone", config.mpc_alone)):
        floats[f"{name}.samples and {name}.horizon"] = _EPISODES_AT_ONCE * mpc.samples * (row + 4 * mpc.horizon)
    name, memory = max(floats, key=floats.__getitem__), config.compute.memory or free_memory()
    if 4 * floats[name] > memory:
        needed = f"{4 * floats[name] / 1e9:,.1f} GB"
        raise UserError(f"This needs {needed} of memory, and there are {memory / 1e9:,.1f} GB. Lower {name}.")
