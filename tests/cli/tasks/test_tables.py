"""The command on columns, groups and many views."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_ib as ib
from pyro_ib.cli.tasks.dib import DIBTask
from pyro_ib.cli.tasks.dib_options import DIBJob
from tests.cases import blobs, metrics, run, shop


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_bits_for_each_column_reach_the_report_and_far_rows_are_flagged():
    table = shop(400).drop(columns=["price", "day"]).rename(columns={"colour": "$\\x$ <b>"})
    table.to_csv("shop.csv", index=False)
    run("fit dib shop.csv --target kind --epochs 200 --seeds 2 --out out")
    bits = pd.read_csv("out/information.csv", index_col="column")
    assert list(bits.index) == ["$\\x$ <b>", "weight", "gift"]
    truth = ib.entropy(table["kind"].value_counts(), unit="bits")
    assert 0.6 < bits["lower_bits"].iloc[0] < truth < bits["upper_bits"].iloc[0]
    assert bits["upper_bits"].iloc[1:].max() < 0.1
    assert bits["kept_share"].iloc[0] == 1 > bits["kept_share"].iloc[1:].max()
    page = Path("out/report.html").read_text()
    assert "The share of 2 fits" in page
    assert all(
        part in page for part in ("Bits for each column", "code distinguishes", "lies between", "most novel")
    )
    table.head(3).assign(weight=[5, 500, 5]).to_csv("new.csv", index=False)
    assert "1 are marked as novel" in run("predict out new.csv --out p.csv")
    assert pd.read_csv("p.csv")["novel"].tolist() == [False, True, False]


def test_ceb_reports_the_rate_within_a_class_and_predict_gives_each_rows():
    shop(200).to_csv("shop.csv", index=False)
    run("fit ceb shop.csv --target kind --epochs 50 --out out")
    assert (metrics()["accuracy"], metrics()["rate"]["quantity"]) == (1, "I(X;Z|Y)")
    run("predict out shop.csv --out p.csv")
    assert pd.read_csv("p.csv")["rate"].mean() > metrics()["rate"]["value"]


def test_a_forgotten_column_is_no_feature_and_its_probes_are_reported():
    shop(200).to_csv("shop.csv", index=False)
    run("fit vib shop.csv --target price --forget colour --epochs 3 --out out")
    assert metrics()["group_chance"] == pytest.approx(1 / 3)
    assert {"group_linear", "group_trees"} <= set(metrics()["control"])
    shop(5).drop(columns="colour").to_csv("new.csv", index=False)
    run("predict out new.csv --out p.csv")
    run("fit vib shop.csv --target kind --forget price --out other", fails="put a number into bins")


def test_three_views_may_have_blank_rows():
    for number in range(3):
        view = pd.DataFrame(blobs(90, number)[0].numpy(), columns=list("abcd"))
        view.iloc[number + 1 : 80 : 7] = np.nan
        view.to_csv(f"{number}.csv", index=False)
    assert "blank in one view or more" in run("fit mib 0.csv 1.csv 2.csv --epochs 25 --out out")
    assert metrics()["matching_auc"] > 0.7
    run("embed out 2.csv --view 2 --out z.csv")
    assert len(pd.read_csv("z.csv")) == 90


def test_a_table_too_small_to_probe_is_fitted_and_says_so():
    shop(40).assign(gift=np.arange(40) % 13 == 0).to_csv("shop.csv", index=False)
    said = run("fit vib shop.csv --target kind --forget gift --epochs 1 --beta 0 --out out")
    assert "whether 'gift' is forgotten is not measured" in said
    assert "group_linear" not in metrics()


def test_a_wide_table_gets_smaller_batches_and_fewer_rows_in_its_posterior(monkeypatch):
    shop().to_csv("shop.csv", index=False)
    monkeypatch.setattr("pyro_ib.cli.tasks.table.SHOWN_CELLS", 48)
    monkeypatch.setattr("pyro_ib.tables.fitting.DIB_BATCH_CELLS", 1)
    task = DIBTask(
        DIBJob(command="fit", method="dib", table=Path("shop.csv"), target="kind", out=Path("run"))
    )
    assert (len(task.parts.test), len(task.shown_rows)) == (16, 8)
    assert task.settings == {"batch_size": 32}
