"""Short animations, as GIFs: they play in any browser, notebook or MLflow page."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from worldmodel.runs.adaptations import RECORD
from worldmodel.runs.atomic import check_file, write_atomically

_SECONDS_A_FRAME, _MARK = 0.05, b"made by worldmodel-explorer"


@dataclass(frozen=True, repr=False)
class Video:
    """A short animation. In a notebook it plays itself."""

    gif: bytes
    """The content of its GIF file."""
    path: Path | None = None
    """Where it was saved, if it was."""

    @classmethod
    def of(cls, frames: Sequence[np.ndarray], seconds: float = _SECONDS_A_FRAME) -> "Video":
        """Make a video of uint8 frames [height, width, 3]. One palette serves all, so that still parts take no room."""
        samples = Image.fromarray(np.concatenate(frames[:: max(len(frames) // 8, 1)]))
        palette = samples.quantize(96, Image.Quantize.MAXCOVERAGE)  # by range, or the sky would take every colour
        first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
        buffer = io.BytesIO()
        first.save(buffer, "GIF", save_all=True, append_images=rest, duration=1000 * seconds, loop=0, comment=_MARK)
        return cls(buffer.getvalue())

    def save(self, path: str | Path) -> "Video":
        """Write the GIF. Only a video that this package made is replaced."""
        path = Path(path).expanduser()
        check_file(path, ".gif", lambda file: file.with_name(RECORD).exists() or _MARK in file.read_bytes())
        write_atomically(path, self.gif)
        return replace(self, path=path)

    @property
    def uri(self) -> str:
        """The GIF as a `data:` URI, for use in an HTML page."""
        return f"data:image/gif;base64,{base64.b64encode(self.gif).decode()}"

    def __repr__(self) -> str:
        return f"Video({self.path or f'{len(self.gif)} bytes'})"

    def _repr_html_(self) -> str:
        return f'<img src="{self.uri}" alt="video">'
