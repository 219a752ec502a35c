"""The look that every figure and page shares."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.lines import Line2D
from matplotlib.text import Text

from iclscope.files.atomic import write_atomically
from iclscope.outputs import OutputFile
from iclscope.progress import duration
from iclscope.report.words import metric
from iclscope.settings import spelled

WIDTH = 7.0  # Inches: the text width of a paper.
# The Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, RED, GREEN, PINK, ORANGE, SKY = PALETTE = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
)
GREY = "#8c8c8c"
# For an exact predictor or a bound.
DASHED: dict[str, Any] = {"linestyle": (0, (4, 2)), "linewidth": 1.1}

_FONT = "DejaVu Sans"  # Matplotlib's own.
_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebebeb",
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "iclscope",
}
# On a log axis whose ends are within a ratio: the first digits of the minor ticks with a label.
_LABELLED = ((3, "123456789"), (5, "23457"), (100, "25"))
_PRINTED = ("pdf", "png")
_DPI = 200
# No dates, so that the same figure gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
    "png": {},
}


def styled() -> AbstractContextManager[None]:
    """Draw and save figures inside this, whatever the user's own Matplotlib settings."""
    return matplotlib.style.context(["default", _STYLE])


def logarithmic(panel: Axes, axis: Literal["x", "y"]) -> None:
    """A log scale with plain labels. Matplotlib's own are maths text, which the style turns off."""
    panel.set(**{f"{axis}scale": "log"})
    ticks = panel.xaxis if axis == "x" else panel.yaxis
    ticks.set_major_formatter("{x:g}")

    def between(value: float, _: object) -> str:
        """The narrower the range, the more of the ticks between powers of ten are labelled."""
        low, high = sorted(ticks.get_view_interval())
        digits = next((own for ratio, own in _LABELLED if high < ratio * low), "")
        return f"{value:g}" if f"{value:.0e}"[0] in digits else ""

    ticks.set_minor_formatter(between)


def key(label: str, **style: Any) -> Line2D:
    """A legend entry for a kind of line."""
    return Line2D([], [], label=label, **{"color": "#333333", **style})


def footnote(figure: Figure, text: str) -> None:
    """A line that travels with the figure, such as the constants that it was drawn for."""
    figure.supxlabel(text, fontsize=6.5, color="#666666")


def fonts_for(text: str) -> list[str] | None:
    """The usual font and any others that `text` needs, as Chinese does. None if they are absent."""
    families: list[str] = []
    lacking = {ord(character) for character in text if character.isprintable()}
    for family, characters in _fonts():
        if lacking & characters or not families:
            families.append(family)
            lacking -= characters
        if not lacking:
            return families
    return None


def _fonts() -> Iterator[tuple[str, frozenset[int]]]:
    """Sans-serif fonts first. Matplotlib's last resort has a box for every character."""
    upright = {font.name for font in fontManager.ttflist if font.style == "normal"}
    for family in sorted(upright, key=lambda name: (name != _FONT, "Sans" not in name, name)):
        if "lastresort" not in family.lower().replace(" ", ""):
            yield family, _characters(family)


@cache
def _characters(family: str) -> frozenset[int]:
    try:
        font = get_font(findfont(FontProperties(family=[family]), fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):  # Removed since it was listed, or unreadable.
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


def save_figure(figure: Figure, folder: Path | None, name: str, shared: bool = False) -> str:
    """Return the SVG in base64, for a page. In `folder`, write `name.pdf` and `name.png`.

    A `shared` folder may hold a user's files, of which none is replaced.
    """
    return store_figure(encode_figure(figure, is_printed=folder is not None), folder, name, shared)


def encode_figure(figure: Figure, is_printed: bool = True) -> dict[str, bytes]:
    """The figure's SVG, and if it `is_printed` its PDF and PNG, by suffix."""
    for text in figure.findobj(Text):
        families = None if text.get_text().isascii() else fonts_for(text.get_text())
        if families:
            text.set_fontfamily(families)
    encoded = {"svg": _encode(figure, "svg")}
    # Laid out once, for all three formats. The engine "none" would still have each drawn twice.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
    if is_printed:
        encoded |= {suffix: _encode(figure, suffix) for suffix in _PRINTED}
    return encoded


def store_figure(
    encoded: Mapping[str, bytes], folder: Path | None, name: str, shared: bool = False
) -> str:
    """As `save_figure`, for what `encode_figure` returned."""
    image = base64.b64encode(encoded["svg"]).decode()
    if folder is None:
        return image
    for suffix in _PRINTED:
        path = folder / f"{name}.{suffix}"
        if shared:
            OutputFile(path).check()
            OutputFile(path).write(encoded[suffix])
        else:
            write_atomically(path, encoded[suffix])
    return image


def showable(figure: Figure) -> Figure:
    """With its ticks made in the present style, and able to show itself in a notebook."""
    figure.draw_without_rendering()
    vars(figure)["_repr_png_"] = lambda: _encode(figure, "png")
    return figure


def remove_figure(folder: Path, name: str) -> None:
    for suffix in _PRINTED:
        (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def render(template: str, **values: Any) -> str:
    """A page with every value escaped. `template` is a path inside the package."""
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("iclscope", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration, metric=metric, count="{:,}".format, spelled=spelled
    )
    return environment


def _encode(figure: Figure, suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix, dpi=_DPI, metadata=_METADATA[suffix])
    return buffer.getvalue()
