"""The command, the scripts, the notebooks and the README, run as a user would run them."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import arviz as az
import nbformat
import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

import pyro_ib as ib
from notebooks import store
from pyro_ib.cli.main import app
from tests.cases import assert_same_state, snapshot

ROOT = Path(__file__).parents[2]


def test_the_demo_leaves_a_model_a_posterior_and_a_picture(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path)])
    assert result.exit_code == 0, result.output
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["accuracy"] > 0.94
    assert 1.7 < metrics["relevance"]["value"] < metrics["rate"]["value"]
    assert f"{metrics['accuracy']:.1%}" in result.output
    assert isinstance(ib.load(tmp_path), ib.VIB)
    assert az.from_netcdf(str(tmp_path / "posterior.nc"))["posterior"]["z"].shape == (1, 200, 360, 2)
    assert imread(tmp_path / "demo.png").std() > 0.05


def test_the_demo_overwrites_nothing_of_the_users(tmp_path):
    pair = ib.VIB(2, 2)
    ib.save(pair, tmp_path)
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path)])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "choose another --out" in result.output
    assert_same_state(ib.load(tmp_path), snapshot(pair))


def test_the_command_line_starts_without_torch():
    program = "import sys, pyro_ib.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_lowest_versions_that_are_tested_are_those_allowed():
    allowed = set(
        re.findall(r"^    ([\w-]+)>=([\d.]+)", (ROOT / "setup.cfg").read_text().split("imitation =")[0], re.M)
    )
    assert allowed <= set(
        re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-lowest.txt").read_text(), re.M)
    )
    assert ("torch", "2.11") in allowed


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "interface.md").read_text()
    assert [name for name in ib.__all__ if getattr(ib, name) and f"`{name}" not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted((ROOT / "scripts").glob("*.py")), ids=lambda path: path.name)
def test_each_script_learns(script):
    assert runpy.run_path(str(script))["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("path", store.NOTEBOOKS, ids=lambda path: path.name)
def test_each_notebook_runs_and_draws(path):
    assert len(store.pictures(store.executed(path, quick=True))) >= 2


@pytest.mark.parametrize("path", store.NOTEBOOKS, ids=lambda path: path.name)
def test_each_notebook_is_stored_with_its_outputs_on_real_data(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert "stand-in" not in store.printed(notebook)
    assert path.stat().st_size < 500_000
