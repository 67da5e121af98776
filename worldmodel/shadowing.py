"""Our packages `tasks` and `planners` have common names, which a user's file can take first."""

from importlib.util import find_spec
from pathlib import Path


def check_not_shadowed() -> None:
    root = Path(__file__).resolve().parent.parent
    for name in ("tasks", "planners"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() != root / name / "__init__.py":
            raise ImportError(
                f"Python found {spec.origin} in place of worldmodel's own package {name!r}. "
                "Rename it, run Python with -P, or use the `worldmodel` command, which is not affected."
            )
