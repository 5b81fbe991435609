"""The command's options and its help."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import pyro_ib as ib
from pyro_ib.cli import main, tasks
from pyro_ib.cli.options import TableJob
from pyro_ib.cli.page import Section
from pyro_ib.cli.tasks.table import TableTask
from tests.cases import FIXTURES, run, shop

RUNS = FIXTURES / "b6523f1" / "runs"


def test_the_version_is_the_librarys():
    assert run("--version") == f"pyro-ib {ib.__version__}\n"


@pytest.mark.parametrize("command", ["fit", "sweep"])
@pytest.mark.parametrize("method", tasks.JOBS)
def test_the_example_in_each_help_is_a_whole_command(command, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = re.search("Example:\n +pyro-ib (.*)", run(f"{command} {method} --help"))[1]
    assert example.startswith(f"{command} {method} ")
    run(example, fails="no file")


@pytest.mark.parametrize(
    ("command", "offered", "not_offered"),
    [
        ("fit vib", "--forget --max-rate --beta --group", "--smiles --nodes --betas"),
        ("sweep vib", "--forget --betas --jobs", "--beta --max-rate"),
        ("fit ceb", "--max-rate", "--task --forget"),
        ("fit dgi", "--directed", "--task --max-rate"),
        ("predict", "--atoms --nodes", "--view"),
        ("embed", "--view", "--atoms"),
    ],
)
def test_help_lists_only_the_options_that_apply(command, offered, not_offered):
    listed = set(re.findall("^  (--[a-z-]+)", run(f"{command} --help"), re.MULTILINE))
    assert listed >= set(offered.split())
    assert not listed & set(not_offered.split())


def test_help_imports_nothing_slow():
    program = (
        "import sys; from pyro_ib.cli.main import app;"
        "app(['fit', 'subgraph', '--help'], standalone_mode=False);"
        "sys.exit(bool({'torch', 'pandas', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict vib shop.csv --atoms a.csv", "a vib model takes a TABLE, and not --atoms"),
        ("embed vib shop.csv --view 1", "and not --view"),
        ("embed mib one.csv --view 2", "--view must be 0"),
        ("predict vib", "takes a TABLE"),
        ("embed dgi --nodes nodes.csv", "takes --nodes and --edges"),
    ],
)
def test_a_run_refuses_the_options_of_other_methods(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(RUNS)
    run(f"{arguments} --out '{tmp_path / 'new.csv'}'", fails=message)
    assert not list(tmp_path.iterdir())


@dataclass(kw_only=True)
class NarrowJob(TableJob):
    """A VIB whose code is two numbers."""

    task_class = f"{__name__}:NarrowTask"
    example = "cars.csv --target mpg"


class NarrowTask(TableTask):
    title = "Narrow IB"

    def build(self, control=False):
        return ib.VIB(self.width, self.num_classes, latent=2, hidden=())

    def sections(self, result):
        return [Section("Two numbers", "are <all> that it keeps")]


def test_a_new_method_needs_its_task_and_one_line_of_registration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop().to_csv("shop.csv", index=False)
    monkeypatch.setitem(tasks.JOBS, "narrow", f"{__name__}:NarrowJob")
    monkeypatch.setattr(main, "app", typer.Typer())
    main._add_training("fit", "")
    fitted = CliRunner().invoke(main.app, "fit narrow shop.csv --target kind --epochs 1 --beta 0 --out out")
    assert fitted.exit_code == 0, fitted.output
    assert "are &lt;all&gt; that it keeps" in Path("out/report.html").read_text(encoding="utf-8")
    assert "Wrote 80 rows" in run("predict out shop.csv --out p.csv")
