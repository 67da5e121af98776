"""MuJoCo and dm_control. Import them from here, because on a server their first import prints a false alarm."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", module="glfw")  # it finds no display, which only a window would need
    import mujoco
    from dm_control import _render as render_backends
    from dm_control import suite
    from dm_control.mujoco import engine, index, wrapper
    from dm_control.rl import control
    from dm_control.utils import rewards

__all__ = ["control", "engine", "index", "mujoco", "render_backends", "rewards", "suite", "wrapper"]
