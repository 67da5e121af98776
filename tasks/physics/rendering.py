"""Choosing an OpenGL backend, at the first picture and not before. Import `mujoco` from here.

MuJoCo and dm_control read MUJOCO_GL when they are imported. Left to themselves they choose a window
system even on a server, and given a backend they load it even for a run that never renders.
"""

import ctypes.util
import importlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.errors import UserError

# A context on a thread of its own cannot be freed at exit, which prints tracebacks.
os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
_headless = sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
_deferred = _headless and "MUJOCO_GL" not in os.environ and "dm_control._render" not in sys.modules
if _deferred:
    os.environ["MUJOCO_GL"] = "disable"

import mujoco  # noqa: E402
from dm_control import _render  # noqa: E402

__all__ = ["backend", "failure", "mujoco", "prepare"]

_OFF = ("disable", "disabled", "off", "false", "0")
_INSTALL = "Install OSMesa (`apt install libosmesa6`), or with a GPU, EGL (`apt install libegl1`)."


def backend() -> str:
    """MUJOCO_GL if it is set; else the desktop's own, EGL with a GPU, or software."""
    if chosen := os.environ.get("MUJOCO_GL"):
        if chosen.lower() in _OFF:
            raise UserError(f"Pictures need OpenGL, which MUJOCO_GL={chosen} turns off. Unset it. {_INSTALL}")
        return chosen
    if not _headless:
        return "glfw"
    for library in ("EGL", "OSMesa") if _has_gpu() else ("OSMesa", "EGL"):
        if ctypes.util.find_library(library):
            return library.lower()
    raise UserError(f"Pictures need OpenGL, and this machine has no display and no library for it. {_INSTALL}")


def prepare() -> None:
    """Call before anything of MuJoCo's renders."""
    name = backend()
    if _render.Renderer is _first_context:
        if name == "osmesa":
            with suppress(ImportError):  # its LLVM crashes if it is loaded after OSMesa's
                importlib.import_module("triton")
        os.environ["MUJOCO_GL"] = name
        try:
            importlib.reload(_render)
        except Exception as error:
            raise UserError(failure(error)) from error


def failure(error: Exception) -> str:
    return f"The OpenGL backend {backend()} did not start ({error}). {_INSTALL}"


def _has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or any(Path("/dev/dri").glob("renderD*"))


def _first_context(**size: int) -> Any:
    prepare()
    return _render.Renderer(**size)


if _deferred:
    del os.environ["MUJOCO_GL"]
    _render.Renderer = _first_context
