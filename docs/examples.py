"""Run the examples of the manual's pages, and write what they print and draw into the pages.

    python -m docs.examples docs/vib.md README.md [--data FOLDER]

A page's ``python`` blocks run in order, with one set of names, in an empty folder. A block marked ``py`` is
shown and not run.

- What a block prints becomes the ``output`` block under it.
- The figures that the blocks of ``NAME.md`` leave open become, in order, its images ``pictures/NAME-*.png``.
- ``FOLDER`` appears as ``data/``, for a page whose data no dependency ships.
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from PIL import Image

EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```output\n.*?^```\n)?", re.DOTALL | re.MULTILINE)
DOTS_PER_INCH = 130


def pictures_of(page: Path) -> list[Path]:
    """Return the images that a page's own code draws."""
    links = re.findall(rf"\]\(([\w./]*pictures/{page.stem.lower()}-[\w-]+\.png)\)", page.read_text("utf-8"))
    return [page.parent / link for link in dict.fromkeys(links)]


def run(page: Path) -> tuple[str, list[Figure], dict]:
    """Run a page, and return its text with fresh output, its figures and the names that it leaves."""
    figures, names = [], {"__name__": "__main__"}

    def with_output(example: re.Match) -> str:
        lines_above = example.string.count("\n", 0, example.start("code"))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * lines_above + example["code"], page, "exec"), names)
        figures.extend(plt.figure(number) for number in plt.get_fignums())
        plt.close("all")
        output = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().rstrip().splitlines())
        return f"```python\n{example['code']}```\n" + (f"\n```output\n{output}```\n" if output else "")

    plt.close("all")
    torch.manual_seed(0)
    return EXAMPLE.sub(with_output, page.read_text("utf-8")), figures, names


def save(figure: Figure, path: Path) -> None:
    """Write a figure with a palette of 256 colours, which makes the file a third as large."""
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=DOTS_PER_INCH, bbox_inches="tight", facecolor="white")
    path.parent.mkdir(exist_ok=True)
    Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def refresh(page: Path, data: Path | None) -> None:
    before = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if data:
            Path("data").symlink_to(data)
        text, figures, _ = run(page)
    if page.read_text("utf-8") != before:
        raise SystemExit(f"{page} was edited while it ran; run it again")
    page.write_text(text, "utf-8")
    pictures = pictures_of(page)
    for figure, path in zip(figures, pictures, strict=False):
        save(figure, path)
    if len(figures) != len(pictures):
        raise SystemExit(f"{page} draws {len(figures)} figures and shows {len(pictures)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--data", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    plt.switch_backend("agg")
    for page in arguments.pages:
        refresh(page.resolve(), arguments.data)
