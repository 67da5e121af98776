"""The errors that users see as one message rather than a traceback."""

import difflib
import traceback
from collections.abc import Iterable


class UserError(ValueError):
    """Something the user can put right. The message names the cause."""


class RunError(RuntimeError):
    """Work that was asked for rightly could not go on: a full disk, a dead worker, divergence."""


def described(error: Exception) -> str:
    """An error in the user's code, with the deepest frame that is not in a library."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {str(error) or (own[-1].line if own else '')}"  # a bare assert says nothing


def unknown_name(kind: str, name: str, valid: Iterable[str], hint: str = "") -> UserError:
    """Refuse `name`, giving the valid names, or the nearest ones where they are many."""
    names = sorted(valid)
    if len(names) > 30:
        advice = f"Nearest: {', '.join(difflib.get_close_matches(name, names, n=5, cutoff=0))}."
    else:
        advice = f"Valid: {', '.join(names) or 'none'}."
    return UserError(f"Unknown {kind} {name!r}. {advice} {hint}".rstrip())
