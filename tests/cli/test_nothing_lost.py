"""A fit's work survives a full disk, a second fit, a narrow stream and odd labels; damage is named."""

import base64
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from pyro_ib.cli import folder
from pyro_ib.cli.main import app
from pyro_ib.cli.tasks.vib import VIBTask
from tests.cases import run, shop

FIT = "fit vib shop.csv --target kind --epochs 1 --beta 0 --out out"
RELEASED = Path(__file__).parents[1] / "fixtures" / "8e050f7" / "runs"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop().to_csv("shop.csv", index=False)


@pytest.mark.parametrize("flag", ["", "--resume"])
def test_a_folder_takes_one_fit_at_a_time(flag):
    with folder.claimed(Path("out")):
        run(f"{FIT} {flag}", fails="another pyro-ib is writing to out")
    assert not Path("out", folder.SETTINGS).exists()


def test_a_fit_that_came_while_the_table_was_read_is_not_overwritten(monkeypatch):
    def overtaken(job):
        shutil.copytree(RELEASED / "vib", "out")
        return VIBTask(job)

    monkeypatch.setattr(VIBTask, "for_job", overtaken)
    run(FIT, fails="exists already")


def test_a_failed_write_costs_one_file_and_a_narrow_stream_nothing(monkeypatch):
    def full(path, content):
        if path.suffix == ".nc":
            raise OSError("No space left on device")
        path.write_bytes(content)

    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_atomically", full)
        result = CliRunner(charset="cp1252").invoke(app, FIT.replace("--beta 0", "").split())
    assert result.exit_code == 1
    assert "\\u03b2 = 0" in result.output
    assert "but not posterior.nc (No space left on device)" in result.output
    assert {"report.html", "metrics.json", "history.csv"} < {path.name for path in Path("out").iterdir()}
    assert "Wrote 80 rows" in run("predict out shop.csv --out p.csv")
    run(FIT.replace("--beta 0", "--resume"))
    assert Path("out/posterior.nc").exists()
    assert "\\u03b2" in CliRunner(charset="cp1252").invoke(app, ["--help"]).output


def test_odd_labels_leave_the_pictures_whole():
    labels = {"red": "a\x0b\x1bb", "green": "x" * 3000 + "1" + "x" * 99, "blue": "x" * 3000 + "2" + "x" * 99}
    shop().replace({"colour": labels}).to_csv("shop.csv", index=False)
    run(FIT.replace("kind", "colour"))
    page = Path("out/report.html").read_text(encoding="utf-8")
    pictures = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall('base64,(.*?)"', page)]
    assert max(float(picture.get("width").removesuffix("pt")) for picture in pictures) < 800
    assert len({text for picture in pictures for text in picture.itertext() if "xxx" in text}) == 2
    assert not re.search("[\x0b\x1b]|x{100}", page)
