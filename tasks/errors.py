"""The errors that users see as one message rather than a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Something the user can put right. The message names the cause."""


def unknown_name(kind: str, name: str, valid: Iterable[str], hint: str = "") -> UserError:
    """Refuse `name`, giving the valid names, or the nearest ones where they are many."""
    names = sorted(valid)
    if len(names) > 30:
        nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
        choices = f"Nearest: {', '.join(nearest)}."
    else:
        choices = f"Valid: {', '.join(names) or 'none'}."
    return UserError(f"Unknown {kind} {name!r}. {choices} {hint}".rstrip())
