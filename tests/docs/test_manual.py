"""The manual's code, run as a reader would run it."""

import math
import re
import warnings
from pathlib import Path

import pytest

import pyro_ib as ib

DOCS = Path(__file__).parents[2] / "docs"
PAGES = """
    columns dgi diagnostics gib held-out information mib objective own-pairs saved-models subgraph tables
    training vib
"""


def run(page):
    """Run a page's Python blocks in order, and return the names that they leave."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    names = {}
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{page}.md, block {number}", "exec"), names)
    return names


def test_the_tutorial_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run("tutorial")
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
    assert names["loaded"].predict(x_test).equal(names["probabilities"])


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES.split())
def test_each_pages_examples_run(page, tmp_path, monkeypatch):
    def shortened(call):
        return lambda *arguments, **options: call(*arguments, **options | {"epochs": 2})

    monkeypatch.chdir(tmp_path)
    for name in ("fit", "sweep"):
        monkeypatch.setattr(ib, name, shortened(getattr(ib, name)))
    with warnings.catch_warnings():
        # Two epochs learn little, and the library says so.
        warnings.filterwarnings("ignore", "the critic is at chance|the (chosen )?fit is no better")
        run(page)
