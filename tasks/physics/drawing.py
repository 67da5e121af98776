"""Drawing a MuJoCo scene with no more work than a picture of that size can show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from tasks.physics import rendering
from tasks.physics.libraries import engine, mujoco

_PLAIN = {"shadow": False, "reflection": False}
_SMOOTH_SIDE = 64
_FEWEST_SLICES, _PIXELS_PER_SLICE, _PIXELS_PER_QUAD = 8, 5, 64
_cameras: WeakKeyDictionary[object, tuple[Any, Any]] = WeakKeyDictionary()
"""Each owner's last camera, which takes longer to make than to use. Kept here, it lets an owner be copied."""


def draw(owner: object, physics: Any, height: int, width: int, camera: int, fit: bool) -> np.ndarray:
    """[height, width, 3]. Without shadows and reflections, which are most of the cost in software.

    With `fit`, round shapes have only as many faces as the picture can show. A small picture is then averaged from a
    larger one, or a thin part would seem to move in jumps.
    """
    model, side = physics.model.ptr, max(height, width)
    scale = max(_SMOOTH_SIDE // side, 1) if fit else 1
    view = physics, scale * height, scale * width, camera
    try:
        with _set_up(model.vis, *view[1:3], side if fit else None), rendering.on_demand():
            if owner not in _cameras or _cameras[owner][0] != (model, view):
                _cameras[owner] = (model, view), engine.Camera(*view)
            image = _cameras[owner][1].render(render_flag_overrides=_PLAIN)
    except (RuntimeError, ImportError, mujoco.FatalError) as error:
        raise rendering.failure(error) from error
    return np.array(Image.fromarray(image).reduce(scale))


@contextmanager
def _set_up(vis: Any, height: int, width: int, side: int | None) -> Iterator[None]:
    """Room for the picture, and the detail for one of this `side`. A scene's first picture fixes both."""
    quality, buffer = vis.quality, vis.global_
    changes = [
        (quality, "shadowsize", 0),
        (buffer, "offheight", max(buffer.offheight, height)),
        (buffer, "offwidth", max(buffer.offwidth, width)),
    ]
    if side:
        slices = max(side // _PIXELS_PER_SLICE, _FEWEST_SLICES)
        most = {"numslices": slices, "numstacks": slices // 2, "numquads": max(side // _PIXELS_PER_QUAD, 1)}
        changes += [(quality, name, min(getattr(quality, name), count)) for name, count in most.items()]
    before = [(group, name, getattr(group, name)) for group, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for change in before:
            setattr(*change)
