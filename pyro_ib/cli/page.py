"""An HTML page of sections, with no script and no outside file. The template escapes the user's text."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_ib.core.findings import Finding
from pyro_ib.tables.spelling import printable
from pyro_ib.version import __version__


@dataclass(frozen=True)
class Picture:
    """An image file's content, with its media type and a caption."""

    content: bytes
    caption: str = ""
    media_type: str = "image/svg+xml"

    @property
    def address(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


def plotted(
    draw: Callable[[Axes], object], caption: str = "", size: tuple[float, float] = (4.2, 3.3)
) -> Picture:
    """Return what ``draw`` puts on a pair of axes. Its text is left for the browser to set, in any script."""
    figure = Figure(figsize=size, layout="constrained")
    file = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        draw(figure.subplots())
        unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=unsigned, bbox_inches="tight")
    return Picture(file.getvalue(), caption)


@dataclass(frozen=True)
class Section:
    """A heading, and whichever of these parts it has, in this order.

    Attributes:
        text: A paragraph.
        items: A list.
        pictures: Images, side by side.
        table: A table, without its index.
        shares: Fractions by name, drawn as bars.
        findings: Checks, each marked as ok or as a warning.
        note: A paragraph in grey.
    """

    title: str
    text: str = ""
    items: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    table: pd.DataFrame | None = None
    shares: pd.Series | None = None
    findings: Sequence[Finding] = ()
    note: str = ""


def render(title: str, summary: str, notices: Sequence[str], sections: Sequence[Section]) -> str:
    """Return the page."""
    source = (files("pyro_ib.cli") / "report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, finalize=_legible)
    return template.render(
        title=title, summary=summary, notices=notices, sections=sections, short=printable, version=__version__
    )


def _legible(value: object) -> object:
    """Spell out control characters. Markup that the template made is a subclass of str, and is left alone."""
    if type(value) is str and not value.isprintable():
        return printable(value, len(value) * 10)
    return value
