"""The manual's code, run as a reader would run it."""

import math
import re
import warnings
from pathlib import Path

import pytest

import pyro_ib as ib
from docs import examples

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {page: page.read_text("utf-8") for page in sorted(DOCS.rglob("*.md"))}
NEEDS_A_DOWNLOAD = ('"data/', "from_pretrained(")
RUNNABLE = [
    page
    for page, text in PAGES.items()
    if examples.EXAMPLE.search(text) and not any(sign in text for sign in NEEDS_A_DOWNLOAD)
]


def test_the_tutorial_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, _, names = examples.run(DOCS / "tutorial.md")
    x_test, y_test, bounds = names["x_test"], names["y_test"], names["bounds"]
    assert names["accuracy"] > 0.95
    assert 2 < bounds.relevance.value < math.log(10) < bounds.bracket[1] < bounds.rate.value < 10

    free, dear = names["measured"][0.0], names["measured"][0.3]
    assert free.rate.value > 10 * bounds.rate.value
    assert free.relevance.value == pytest.approx(bounds.relevance.value, abs=0.15)
    assert dear.rate.value < bounds.rate.value
    assert dear.relevance.value < bounds.relevance.value - 0.2

    assert names["diagnosis"].warnings == ["calibration"]
    assert names["draws"]["posterior"]["z"].dims == ("chain", "draw", "row", "latent")
    assert (names["by_hand"].predict(x_test).argmax(-1).numpy() == y_test).mean() > 0.9


def test_the_readmes_example_shows_what_it_says():
    _, figures, names = examples.run(DOCS.parent / "README.md")
    bits = names["bits"]["lower"]
    assert bits[["bmi", "s5"]].min() > 0.3
    assert bits.drop(["bmi", "s5"]).sum() < bits[["bmi", "s5"]].sum() / 2
    assert len(figures) == 1


def test_the_readmes_figures_are_those_of_the_benchmarks():
    table = (DOCS.parent / "README.md").read_text("utf-8").split("## Figures")[1].split("\n## ")[0]
    measured = "".join(text for page, text in PAGES.items() if page.parent.name == "benchmarks")
    figures = re.findall(r"\d+\.\d+(?: ± \d+\.\d+)?", table)
    assert figures
    assert [figure for figure in figures if f" {figure} " not in measured] == []


def test_every_picture_is_shown_and_every_printing_example_has_its_output():
    manual = "".join(PAGES.values()) + (DOCS.parent / "README.md").read_text("utf-8")
    assert [path.name for path in (DOCS / "pictures").iterdir() if f"/{path.name})" not in manual] == []
    for example in examples.EXAMPLE.finditer(manual):
        assert "print(" not in example["code"] or "```output" in example[0], example["code"]


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_each_pages_examples_run(page, tmp_path, monkeypatch):
    def shortened(call):
        return lambda *arguments, **options: call(*arguments, **options | {"epochs": 2})

    monkeypatch.chdir(tmp_path)
    for name in ("fit", "sweep"):
        monkeypatch.setattr(ib, name, shortened(getattr(ib, name)))
    with warnings.catch_warnings():
        # Two epochs learn little, and the library says so.
        warnings.filterwarnings("ignore", "the critic is at chance|the (chosen )?fit is no better")
        warnings.filterwarnings("ignore", "the rate ended at .* over its budget")
        warnings.filterwarnings("ignore", module="lightning")  # Its advice on workers, and its deprecations.
        _, figures, _ = examples.run(page)
    assert len(figures) == len(examples.pictures_of(page))


def test_a_page_gets_its_output_and_its_picture_from_its_code(tmp_path):
    printing = "```python\nimport matplotlib.pyplot as plt\nprint(6 * 7)\n```\n"
    drawing = "```python\nplt.plot([0, 1])\n```\n"
    rest = "\n![A line](pictures/page-line.png)\n\n```py\nnever_run()\n```\n"
    page = tmp_path / "page.md"
    page.write_text(f"{printing}\n{drawing}\n```output\nstale\n```\n{rest}")
    examples.refresh(page, data=None)
    assert page.read_text() == f"{printing}\n```output\n42\n```\n\n{drawing}{rest}"
    assert (tmp_path / "pictures" / "page-line.png").exists()
