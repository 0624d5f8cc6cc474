"""The look that all pictures share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trajstore._display import truncate
from trajstore.errors import needs_extra

BLUE, PALE, GREY = "#1f6fb4", "#c6d6e6", "#5f6770"

_STYLE: Any = {
    "text.parse_math": False,  # A `$` in a name is a dollar sign.
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "lines.linewidth": 1.1,
    "legend.frameon": False,
}


@contextmanager
def canvas(file: Path, title: str, width: float, height: float) -> Iterator[Any]:
    """A figure, in inches, that is saved to `file` at the end."""
    with needs_extra("plot"):
        import matplotlib
        from matplotlib.figure import Figure
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The picture shows it plainly.
        figure = Figure((width, height), dpi=120, layout="constrained")
        figure.suptitle(truncate(title, 150), x=0.008, ha="left", fontsize=11, weight="bold")
        yield figure
        figure.savefig(file)
