"""Pictures, drawn without pyplot's global state or a display."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hetkern.data.files import writing
from hetkern.reports.names import font_families

COLOURS = ("#1f6fb2", "#e08214", "#2a9d6f", "#c0392b", "#7b52ab", "#56b4e9", "#e377c2", "#b5b520", "#7a4a2b")
GREY = "#c4c7cc"
_STYLE = {
    # Users' names stay text: a dollar sign starts no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "grid.alpha": 0.3,
}


@contextmanager
def picture(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, saved whole at the end in the format that the path's suffix names."""
    with matplotlib.rc_context(_STYLE | {"font.family": font_families()}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
        yield figure
        with writing(path) as file:
            figure.savefig(file, format=path.suffix[1:])


@contextmanager
def shaded_grid(
    path: Path, shades: np.ndarray, texts: np.ndarray, rows: Sequence[str], columns: Sequence[str]
) -> Iterator[Axes]:
    """A picture of a matrix, whose cells have a text and a shade from 0 to 1."""
    left, below = (0.075 * max(map(len, names)) for names in (rows, columns))
    cell = max(0.52, min(0.9, 4 / len(columns)))
    slanted = below > cell
    width, height = 0.9 + left + cell * len(columns), 1.2 + 0.6 * below * slanted + 0.8 * cell * len(rows)
    with picture(path, max(width, 5), height) as figure:
        axes = figure.subplots()
        axes.pcolormesh(*(np.arange(len(n) + 1) - 0.5 for n in (columns, rows)), shades, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(texts != "").tolist():
            colour, size = "white" if shades[row, column] > 0.55 else "black", 8 if cell < 0.6 else 10
            axes.text(column, row, texts[row, column], c=colour, size=size, ha="center", va="center", in_layout=False)
        slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
        axes.set_xticks(range(len(columns)), columns, **slant)
        axes.set_yticks(range(len(rows)), rows)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        yield axes
