"""Choosing an OpenGL backend, at the first image and not before.

dm_control chooses when it is imported, and left to itself it takes a window system even on a server.
"""

import ctypes.util
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from tasks.errors import UserError
from tasks.physics.libraries import render_backends

_OFF = ("disable", "disabled", "off", "false", "0")
_INSTALL = "Install OSMesa (`apt install libosmesa6`), or with a GPU, EGL (`apt install libegl1`)."
_TRY_EGL = "from dm_control import _render; _render.Renderer(8, 8).free()"


def backend() -> str:
    """MUJOCO_GL if it is set; else the desktop's own, EGL with a GPU, or software."""
    if chosen := os.environ.get("MUJOCO_GL"):
        if chosen.lower() in _OFF:
            raise UserError(f"Images need OpenGL, which MUJOCO_GL={chosen} turns off. Unset it. {_INSTALL}")
        return chosen
    if not _is_headless():
        return "glfw"
    if (loaded := os.environ.get("PYOPENGL_PLATFORM")) in ("egl", "osmesa"):
        return loaded
    has_egl, has_osmesa = (ctypes.util.find_library(name) for name in ("EGL", "OSMesa"))
    if has_egl and (not has_osmesa or (_has_gpu() and _egl_starts())):
        return "egl"
    if has_osmesa:
        return "osmesa"
    raise UserError(f"Images need OpenGL, and this machine has no display and no library for it. {_INSTALL}")


@contextmanager
def on_demand() -> Iterator[None]:
    """Within this, a dm_control `Physics` that needs an OpenGL context gets one of our `backend`."""
    theirs, render_backends.Renderer = render_backends.Renderer, _new_context
    try:
        yield
    finally:
        render_backends.Renderer = theirs


def failure(error: Exception) -> UserError:
    return UserError(f"The OpenGL backend {backend()} did not start ({error}). {_INSTALL}")


def _new_context(**size: int) -> Any:
    name = backend()
    try:
        return _context_class(name)(**size)
    except Exception as error:
        raise failure(error) from error


@cache
def _context_class(name: str) -> Any:
    if name not in ("egl", "osmesa"):
        return importlib.import_module("dm_control._render.glfw_renderer").GLFWContext
    if name == "osmesa":
        with suppress(ImportError):  # its LLVM crashes if it is loaded after OSMesa's
            importlib.import_module("triton")
    was_set = "PYOPENGL_PLATFORM" in os.environ
    try:
        module = importlib.import_module(f"dm_control._render.pyopengl.{name}_renderer")
    finally:
        if not was_set:  # that import sets it for PyOpenGL, which reads it only once
            os.environ.pop("PYOPENGL_PLATFORM", None)
    if name == "egl":
        return module.EGLContext
    # A context on a thread of its own cannot be freed at exit, which prints tracebacks.
    return partial(module.OSMesaContext, render_executor_class=module.base.executor.PassthroughRenderExecutor)


def _is_headless() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists() or any(Path("/dev/dri").glob("renderD*"))


@cache
def _egl_starts() -> bool:
    """EGL fails without a vendor's driver. Another process tries it, since PyOpenGL can load only one backend."""
    command, variables = [sys.executable, "-P", "-c", _TRY_EGL], os.environ | {"MUJOCO_GL": "egl"}
    try:
        return subprocess.run(command, env=variables, capture_output=True, timeout=60, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False
