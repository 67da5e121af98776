"""Line charts, as PNG."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_COLUMNS = 3
_STYLE = {
    "text.parse_math": False,  # a reward's name is text, dollar signs and all
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


class Line(NamedTuple):
    label: str
    x: Any
    y: Any
    low: Any = None
    high: Any = None


def panels(charts: Mapping[str, Sequence[Line]], x_label: str, log: bool = False) -> bytes:
    """One chart for each title. The lines' x are numbers, or names."""
    import matplotlib as mpl  # slow to import
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(len(charts), _COLUMNS)
    rows, (width, height) = -(-len(charts) // columns), (6, 3.4) if len(charts) == 1 else (3.2, 2.3)
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        for number, (title, lines) in enumerate(charts.items()):
            axes = figure.add_subplot(rows, columns, number + 1)
            for index, line in enumerate(lines):
                style = {"marker": "o" if len(line.x) < 12 else "", "linestyle": "-" if index < 10 else "--"}
                (drawn,) = axes.plot(line.x, line.y, label=line.label, markersize=3.5, **style)  # type: ignore[arg-type]
                if line.low is not None:
                    axes.fill_between(line.x, line.low, line.high, color=drawn.get_color(), alpha=0.15, linewidth=0)
            axes.set(title=title, xlabel=x_label, yscale="log" if log else "linear")
            if not isinstance(lines[0].x[0], str):
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            if log:
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))
                axes.yaxis.set_minor_formatter(lambda *_: "")
            if number == 0 and len(lines) > 1 and lines[0].label:
                axes.legend(axes.lines, [line.label for line in lines])
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def as_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
