"""The command holds out rows that the training rows do not give away."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_ib.cli.scores import class_scores
from pyro_ib.cli.tasks.dgi import DGITask
from pyro_ib.cli.tasks.dgi_options import DGIJob
from pyro_ib.cli.tasks.mib import MIBTask
from pyro_ib.cli.tasks.mib_options import MIBJob
from pyro_ib.cli.tasks.vib import VIBTask
from pyro_ib.cli.tasks.vib_options import VIBJob
from tests.cases import metrics, one_line_error, run

OUT = Path("out")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(rows=100, seed=0):
    stream = np.random.default_rng(seed)
    table = pd.DataFrame(stream.normal(size=(rows, 4)).round(3), columns=list("abcd"))
    return table.assign(y=stream.choice(["no", "yes"], rows))


def visits():
    """Four rows for each of 50 patients, which differ a little and share their label."""
    table = pd.concat([noise(50).assign(patient=[f"P{n}" for n in range(50)])] * 4, ignore_index=True)
    return table.assign(a=table["a"] + noise(200, 1)["a"] / 20)


def walk(rows=200):
    steps = noise(rows)
    days = pd.date_range("2022-01-01", periods=rows).strftime("%Y-%m-%d")
    return pd.DataFrame({"day": days, "x": steps["a"].cumsum().round(3), "y": steps["b"].cumsum().round(3)})


def task_of(table, **options):
    table.to_csv("t.csv", index=False)
    return VIBTask(VIBJob(command="fit", method="vib", table=Path("t.csv"), target="y", out=OUT, **options))


def assert_apart(labels, parts):
    train, validation, test = (set(np.asarray(labels)[rows]) for rows in parts.named().values())
    assert len(train | validation | test) == len(train) + len(validation) + len(test)


def test_copies_stay_on_one_side_though_each_has_its_own_name():
    table = pd.concat([noise(50)] * 4).assign(name=[f"row {n}" for n in range(200)])
    parts = task_of(table).parts
    assert parts.kind == "copies"
    assert_apart(table["a"], parts)


@pytest.mark.parametrize("option", ["id", "group"])
def test_a_patients_rows_stay_on_one_side_and_the_column_is_no_feature(option):
    task = task_of(visits(), **{option: "patient"})
    assert_apart(visits()["patient"], task.parts)
    assert "'patient'" in task.parts.reason
    assert list(task.source.spans) == list("abcd")


def test_a_group_is_joined_with_repeated_ids():
    table = noise(200).assign(site=np.arange(200) // 5, name=(np.arange(200) + 1) // 2 + 1000)
    parts = task_of(table[table.index % 20 != 19], group="site", id="name").parts
    for column in ("site", "name"):
        assert_apart(table[column][table.index % 20 != 19], parts)


@pytest.mark.parametrize("options", [{"time": "day"}, {}])
@pytest.mark.parametrize("order", [np.arange(200), np.arange(200)[::-1], noise(200)["a"].argsort()])
def test_the_latest_days_are_held_out_however_the_file_lists_them(order, options):
    table = walk().iloc[order]
    parts = task_of(table, **options).parts
    train, validation, test = (np.asarray(order)[rows] for rows in parts.named().values())
    assert sorted(test) == list(range(160, 200))
    assert train.max() + 1 < validation.min() < validation.max() + 1 < test.min()
    assert len(set(parts.units(parts.test))) < 10


def test_a_series_without_dates_is_held_out_from_the_end_even_if_an_id_repeats():
    table = walk().drop(columns="day").assign(name=[f"n{max(n, 1)}" for n in range(200)])
    assert task_of(table.drop(columns="name")).parts.test.min() == 160
    assert task_of(table, id="name").parts.test.min() == 160


def test_rows_of_one_time_stay_together_and_time_overrules_the_ids():
    table = noise(200).assign(week=np.arange(200) % 40, store=[f"s{n // 40}" for n in range(200)])
    parts = task_of(table, time="week", id="store").parts
    assert set(table["week"][parts.test]) == set(range(32, 40))
    assert "not for new ids" in parts.reason


@pytest.mark.parametrize("by", ["y", "a"])
def test_a_sorted_table_of_independent_rows_is_split_at_random(by):
    table = noise(200).sort_values(by)
    parts = task_of(table).parts
    assert parts.kind == "rows"
    assert (table["y"].iloc[parts.test] == "yes").mean() == pytest.approx(
        (table["y"] == "yes").mean(), abs=0.03
    )


def test_the_split_has_a_seed_of_its_own():
    first, refitted, resplit = (
        task_of(noise(), **seed).parts.test for seed in ({}, {"seed": 1}, {"split_seed": 1})
    )
    assert set(first) == set(refitted) != set(resplit)


def test_a_users_own_split_is_followed():
    part = np.array(["Train"] * 60 + ["val"] * 15 + ["test"] * 20 + [""] * 5)
    task = task_of(noise().assign(part=part), split_column="part")
    assert [list(rows) for rows in task.parts.named().values()] == [
        list(range(60)),
        list(range(60, 75)),
        list(range(75, 95)),
    ]
    assert "part" not in task.source.spans

    parts = task_of(
        visits().assign(part=["train"] * 150 + ["test"] * 50), split_column="part", id="patient"
    ).parts
    assert sorted([*parts.train, *parts.validation]) == list(range(150))
    assert "50 of its test rows have a copy or an id" in parts.reason


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["train"] * 99 + ["tset"], {"split_column": "k"}, "data row 100 has 'tset'"),
        (["train"] * 100, {"split_column": "k"}, "no labelled row as test"),
        (["p", "q", "", "r"] * 25, {"group": "k"}, "data row 3 is blank in 'k'"),
        (["p", "q"] * 50, {"group": "k"}, "more groups than 2"),
        (["p", "q"] * 50, {"time": "k"}, "neither dates nor numbers"),
        (["p", "q"] * 50, {"group": "y"}, "names the target"),
        (["p", "q"] * 50, {"group": "k", "time": "a"}, "give --group or --time, not both"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(cells, options, message):
    with one_line_error(message):
        task_of(noise().assign(k=cells), **options)


def test_views_and_graphs_take_the_same_options():
    table = visits()
    table[["a", "b"]].to_csv("one.csv", index=False)
    table[["c", "d", "patient"]].to_csv("two.csv", index=False)
    views = {"view1": Path("one.csv"), "view2": Path("two.csv")}
    task = MIBTask(MIBJob(command="fit", method="mib", out=OUT, group="patient", **views))
    assert_apart(table["patient"], task.parts)
    assert list(task.sources[1].spans) == ["c", "d"]

    table.to_csv("nodes.csv", index_label="node")
    Path("edges.csv").write_text("source,target\n0,1\n1,2\n")
    files = {"nodes": Path("nodes.csv"), "edges": Path("edges.csv")}
    task = DGITask(DGIJob(command="fit", method="dgi", out=OUT, target="y", group="patient", **files))
    assert_apart(table["patient"], task.parts)


def test_repeating_each_row_leaves_the_standard_error_as_it_was():
    y, probabilities = np.arange(20) % 2, np.tile([0.9, 0.1], (20, 1))
    repeated = class_scores(probabilities.repeat(4, 0), y.repeat(4), np.arange(20).repeat(4))
    assert repeated["accuracy_standard_error"] == pytest.approx(np.sqrt(0.25 / 19))


def test_random_labels_score_as_chance_and_the_run_says_how_it_was_split():
    visits().to_csv("t.csv", index=False)
    said = run("fit vib t.csv --target y --id patient --epochs 30 --beta 0 --out out")
    split = metrics()["split"]
    assert (split["kind"], split["test_units"]) == ("groups", 10)
    assert metrics()["accuracy"] < 0.85
    assert metrics()["accuracy_standard_error"] > 0.11
    assert split["reason"] in said
    assert f"Warning: {metrics()['warnings']['chance']}" in said
    assert "Whole groups were held out" in Path("out/report.html").read_text()
