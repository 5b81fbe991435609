import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from pyro_ib.cli.main import app
from tests.cases import FIXTURES, FORMULA, MARKUP, communities, metrics, run, shop

GRAPH = "--nodes nodes.csv --edges edges.txt"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop(200).to_csv("shop.csv", index=False)
    data = communities(90)
    nodes = pd.DataFrame(data.x.numpy(), columns=list("abcd"), index=[f"n{7 * i}" for i in range(90)])
    nodes["label"] = np.array(["x", "y", "z"])[data.y]
    nodes.assign(label=nodes["label"].where(np.arange(90) >= 9)).to_csv("nodes.csv", index_label="name")
    edges = [f"{nodes.index[a]} {nodes.index[b]}" for a, b in data.edge_index.T.tolist()]
    Path("edges.txt").write_text("\n".join([*edges, "n0 n7"]))


def test_a_classifier_keeps_users_text_as_text_in_files_and_in_a_browser():
    table = shop(200).rename(columns={"colour": MARKUP}).replace({"kind": {"warm": FORMULA, "cool": MARKUP}})
    table.to_csv("odd.csv", index=False)
    output = run("fit vib odd.csv --target KIND --out out --epochs 20")
    assert "classification into 2 classes" in output
    assert "left out as an id: 'order id'" in output
    assert (
        min(metrics()["accuracy"], metrics()["control"]["accuracy"], metrics()["baseline"]["accuracy"]) > 0.9
    )
    assert set(az.from_netcdf("out/posterior.nc")["posterior_predictive"]["class"].values) == {
        MARKUP,
        FORMULA,
    }
    table.drop(columns="kind").iloc[:, ::-1].to_csv("new.csv", index=False, sep=";", decimal=",")
    run("predict out new.csv --out p.csv")
    assert list(pd.read_csv("p.csv").iloc[:, 0]) == list(table["kind"].replace(FORMULA, "'" + FORMULA))
    run("predict out new.csv --out p.csv", fails="exists already")

    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        assert not os.environ.get("CI")
        pytest.skip("no Chromium")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:)', page)
    look = (
        "document.title = JSON.stringify([[...document.images].map(i => i.naturalWidth), "
        "document.body.innerText])"
    )
    Path("page.html").write_text(f"<script>onload = () => {{ {look} }}</script>{page}", encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--user-data-dir=profile", "--dump-dom"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    seen = subprocess.run(
        [browser, *flags, Path("page.html").resolve().as_uri()], capture_output=True, timeout=120
    )
    widths, words = json.loads(
        html.unescape(re.search("<title>(.*?)</title>", seen.stdout.decode(), re.DOTALL)[1])
    )
    assert len(widths) == 5
    assert min(widths) > 100
    assert re.search(f"and not causes.\n+{re.escape(MARKUP)}", words)


def test_a_regression_without_a_header_predicts_with_or_without_its_target():
    shop(200).to_csv("plain.csv", index=False, header=False)
    shop(200).drop(columns="price").to_csv("new.csv", index=False, header=False)
    assert "regression of '5'" in run(
        "fit vib plain.csv --target -2 --id 0 --out out --epochs 30 --max-rate 3"
    )
    for name in ("plain", "new"):
        run(f"predict out {name}.csv --out {name}-p.csv")
    found, price = pd.read_csv("new-p.csv"), shop(200)["price"]
    assert found.equals(pd.read_csv("plain-p.csv"))
    assert found["prediction"].corr(price) > 0.9
    assert 0.8 < price.between(found["lower_90"], found["upper_90"]).mean() < 1
    run("embed out new.csv --out z.csv")
    assert list(pd.read_csv("z.csv")["id"]) == list(range(1000, 1200))


@pytest.mark.parametrize("command", ["fit gib-bern", "sweep gib-cat --betas 0.001,0.01 --seeds 1"])
def test_a_graph_labels_its_blank_nodes_and_doubts_the_planted_edge(command):
    run(f"{command} {GRAPH} --target label --out out --epochs 30")
    blank = pd.read_csv("out/predictions.csv")
    assert (list(blank["id"][:2]), list(blank["prediction"])) == (["n0", "n7"], list("xyz" * 3))
    assert ["n0", "n7"] in pd.read_csv("out/doubted_edges.csv").head(5)[["source", "target"]].values.tolist()
    run(f"predict out {GRAPH} --out p.csv")
    assert pd.read_csv("p.csv").head(9).equals(blank)
    run("predict out nodes.csv --out q.csv", fails="takes --nodes and --edges")


@pytest.mark.parametrize("options", ["--drop label", "--target label --beta 0.001"])
def test_dgi_embeds_nodes(options):
    run(f"fit dgi {GRAPH} {options} --out out --epochs 15")
    run(f"embed out {GRAPH} --out z.csv")
    assert pd.read_csv("z.csv").shape == (90, 513)
    run(f"predict out {GRAPH} --out p.csv", fails="use embed")


def test_a_graph_without_features_knows_its_nodes_in_any_order():
    nodes = pd.read_csv("nodes.csv")[["name", "label"]]
    nodes.to_csv("nodes.csv", index=False)
    nodes[::-1].to_csv("turned.csv", index=False)
    run(f"fit gib-bern {GRAPH} --target label --out out --epochs 10 --beta 0")
    run(f"predict out {GRAPH} --out p.csv")
    run("predict out --nodes turned.csv --edges edges.txt --out q.csv")
    assert pd.read_csv("q.csv")[::-1].reset_index(drop=True).equals(pd.read_csv("p.csv"))


def test_two_views_are_paired_by_id():
    shop(200)[["order id", "colour", "weight"]].to_csv("a.csv", index=False)
    shop(200)[["order id", "kind", "price"]][::-1].to_csv("b.csv", index=False)
    run("fit mib a.csv b.csv --out out", fails="different orders; give --id")
    run("fit mib a.csv b.csv --id 'order id' --out out --epochs 30")
    assert metrics()["matching_auc"] > 0.8
    run("embed out b.csv --view 1 --out z.csv")
    assert pd.read_csv("z.csv").shape == (200, 65)


@pytest.mark.parametrize("survived", [0, 1, 4, 9, 12, 14])
def test_a_run_killed_at_any_write_resumes_to_the_same_result(survived, monkeypatch):
    command, writes = "fit vib shop.csv --target kind --epochs 4 --out", iter(range(survived))
    monkeypatch.setattr("pyro_ib.cli.report.page", lambda *_: "")
    run(f"{command} whole")

    def die(_):
        if next(writes, None) is None:
            raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", die)
        assert CliRunner().invoke(app, f"{command} out".split()).exit_code == 9
    if survived:
        run(f"{command} out", fails="give --resume")
        run(f"{command} out --resume --seed 1", fails="different seed")
    run(f"{command} out --resume")
    assert metrics() == metrics("whole")
    assert "finished already" in run(f"{command} out --resume")


def test_a_format_1_run_still_predicts():
    shop(5).to_csv("new.csv", index=False)
    run(f"predict '{FIXTURES}/format-1-run' new.csv --out p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv"), pd.read_csv(FIXTURES / "format-1-run.csv"), rtol=0.01)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vib shops.csv --target kind", "no file shops.csv; did you mean 'shop.csv'"),
        ("vib shop.csv --target prize", "no column 'prize'; did you mean 'price'"),
        ("vib one.csv --target kind", "single class, 'warm'"),
        ("vib empty.csv --target kind", "is empty"),
        ("vib infinite.csv --target kind", "'price' has an infinite value"),
        ("vib shop.csv --target kind --task regression", "holds numbers, but data row 1"),
        ("vib shop.csv --target kind --beta 1 --max-rate 1", "not both"),
        ("vib shop.csv --target kind --max-rate 0", "max_rate must be"),
        ("vib shop.csv --target kind --device tpu", "device must be"),
        ("gib-cat --nodes nodes.csv --edges stray.csv --target label", "names the node 'n1'"),
        ("gib-cat --nodes shop.csv --edges edges.txt --target kind --id colour", "appears twice"),
        ("mib shop.csv nodes.csv", "as many rows"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, message):
    shop().assign(kind="warm").to_csv("one.csv", index=False)
    shop().assign(price=np.r_[np.inf, np.arange(79.0)]).to_csv("infinite.csv", index=False)
    Path("empty.csv").touch()
    Path("stray.csv").write_text("n0,n1\nn0,n7\n")
    run(f"fit {command} --out out", fails=message)
    assert not Path("out").exists()


@pytest.mark.parametrize("flag", ["", "--resume"])
def test_a_folder_of_the_users_is_left_alone(flag):
    before = sorted(Path().iterdir())
    run(f"fit vib shop.csv --target kind --out . {flag}", fails="exists")
    assert sorted(Path().iterdir()) == before


@pytest.mark.slow
def test_a_graphs_target_may_be_a_number_or_several_labels():
    nodes = pd.read_csv("nodes.csv")
    sizes = nodes["label"].map({"x": 10.0, "y": 20.0, "z": 40.0}) + np.linspace(0, 1, 90)
    nodes.assign(label=sizes).to_csv("sizes.csv", index=False)
    assert "Regression of 'label'" in run(
        "fit gib-bern --nodes sizes.csv --edges edges.txt --target label --out out"
    )
    assert metrics()["r2"] > 0.9
    assert len(pd.read_csv("out/predictions.csv")) == 9
    run(f"predict out {GRAPH} --out sizes-new.csv")
    np.testing.assert_allclose(pd.read_csv("sizes-new.csv")["prediction"][:3], [10.5, 20.5, 40.5], atol=4)

    nodes.assign(label=nodes["label"].map({"x": "p; q", "y": "q", "z": ";"})).to_csv("sets.csv", index=False)
    run("fit gib-cat --nodes sets.csv --edges edges.txt --target label --task multilabel --out sets")
    assert metrics("sets")["label_accuracy"] > 0.9
    run(f"predict sets {GRAPH} --out sets-new.csv")
    assert list(pd.read_csv("sets-new.csv", keep_default_na=False)["prediction"][:3]) == ["p;q", "q", ""]


def test_many_whole_numbers_that_repeat_are_classes_on_a_graph():
    pd.read_csv("nodes.csv").assign(label=np.arange(90) % 12).to_csv("nodes.csv", index=False)
    assert "into 12 classes" in run(f"fit gib-bern {GRAPH} --target label --out out --epochs 2")
