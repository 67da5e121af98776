"""Load `file.py:name` and `package.module:name` without touching `sys.path`."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tasks.errors import UserError, unknown_name


def load_object(reference: str) -> Any:
    """Import the file or module before the last colon and return the name after it."""
    location, _, name = reference.rpartition(":")
    try:
        module = _run_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
    except Exception as error:
        raise UserError(f"Could not load {reference}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown_name(f"function in {location}", name, defined)
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # A private module name lets the user's file be called tasks.py, or anything else.
    module = ModuleType(f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it by that name
    exec(code, vars(module))
    return module
