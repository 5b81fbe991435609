import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.signal import lfilter
from sklearn import datasets

from pyro_ib.inference.splits import split_rows
from pyro_ib.information.units import units_of


def autoregressive(rng, rows, columns, memory=0.98):
    return lfilter([1], [1, -memory], rng.normal(size=(rows, columns)), axis=0)


def shared(labels, split):
    sides = [set(np.asarray(labels)[rows.numpy()]) for rows in (split.training, split.validation, split.test)]
    return [first & second for first, second in itertools.combinations(sides, 2) if first & second]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_independent_rows_are_the_start_of_a_permutation_from_the_global_stream(rng):
    x = torch.tensor(rng.normal(size=(101, 3)))
    torch.manual_seed(3)
    order, after = torch.randperm(101, device="cpu"), torch.rand(1)
    torch.manual_seed(3)
    split = split_rows((x, None), 0.2)
    assert split.kind == "rows"
    assert split.validation.equal(order[:21])
    assert split.training.equal(order[21:])
    assert torch.rand(1) == after


FORMS = {
    "array": lambda x: x,
    "tensor": lambda x: torch.tensor(x).float().reshape(-1, 2, 4),
    "dict": lambda x: {"a": torch.tensor(x[:, :3]), "b": torch.tensor(x[:, 3:])},
    "scipy": sparse.csr_matrix,
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "frame": lambda x: pd.DataFrame(x).assign(text=[f"t{each:.3f}" for each in x[:, 0]]),
    "one column": lambda x: x[:, :1],
    "with gaps": lambda x: np.where(x > 1, np.nan, x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("adjacent", [False, True])
def test_copies_stay_on_one_side(rng, form, adjacent):
    source = rng.integers(100, size=400)
    source = np.sort(source) if adjacent else source
    x, y = rng.normal(size=(100, 8))[source], rng.integers(2, size=100)[source]
    split = split_rows((FORMS[form](x), y), 0.2, 0.1, seed=0)
    assert split.kind == "copies"
    assert not shared(source, split)
    assert abs(len(split.validation) - 80) < 6
    assert len(split.training) + len(split.validation) + len(split.test) == 400


@pytest.mark.parametrize("columns", [8, 12, 30])
def test_a_repeated_table_of_bits_is_copies(rng, columns):
    x, y = rng.integers(2, size=(100, columns)), rng.integers(2, size=100)
    split = split_rows((np.tile(x, (4, 1)), np.tile(y, 4)), 0.2, seed=0)
    assert not shared(np.tile(np.arange(100), 4), split)


@pytest.mark.parametrize(("rows", "times"), [(10, 40), (15, 30), (19, 11)])
def test_a_few_rows_that_are_repeated_often_are_copies(rng, rows, times):
    source = rng.permutation(np.repeat(np.arange(rows), times))
    x, y = rng.normal(size=(rows, 8)), rng.integers(2, size=rows)
    assert not shared(source, split_rows((x[source], y[source]), 0.2, seed=0))


DISCRETE = {
    "a truth table, repeated": lambda rng: np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (250, 1)),
    "balanced one-hot": lambda rng: np.eye(10)[rng.permutation(1000) % 10],
    "two bits": lambda rng: rng.integers(2, size=(1000, 2)),
    "one column of 60 levels": lambda rng: rng.integers(60, size=(1000, 1)),
    "one-hot": lambda rng: np.eye(40)[rng.integers(40, size=1000)],
    "three one-hot columns": lambda rng: np.eye(4)[rng.integers(4, size=(1000, 3))].reshape(1000, -1),
    "standardised levels": lambda rng: rng.integers(5, size=(1000, 3)) / 1.41 - 0.3,
    "embedded levels": lambda rng: rng.normal(size=(6, 8))[rng.integers(6, size=1000)],
}


@pytest.mark.parametrize("name", DISCRETE)
def test_rows_of_few_categories_are_not_copies(rng, name):
    x = DISCRETE[name](rng)
    assert units_of((x, x[:, 0] > x[:, 0].mean())).kind == "rows"


def test_groups_stay_on_one_side_and_copies_join_them(rng):
    groups = np.array([f"p{each}" for each in rng.integers(30, size=300)])
    x = rng.normal(size=(300, 3))
    x[1] = x[0]
    for seed in range(10):
        split = split_rows(x, 0.3, 0.2, groups=groups, seed=seed)
        assert not shared(groups, split)
        assert not shared(x[:, 0], split)
    assert "out of 29" in split.reason


def test_each_side_gets_its_share_of_each_class(rng):
    y = rng.permutation(np.repeat([0, 1, 2], [179, 20, 1]))
    for seed in range(5):
        split = split_rows((rng.normal(size=(200, 2)), y), 0.2, 0.1, classes=y, seed=seed)
        assert np.bincount(y[split.validation], minlength=3).tolist() == [36, 4, 0]
        assert np.bincount(y[split.test], minlength=3).tolist() == [18, 2, 0]


def test_ordered_rows_are_held_out_from_the_end_after_gaps(rng):
    split = split_rows(autoregressive(rng, 2000, 4, 0.9), 0.2, 0.1, ordered=True)
    assert split.test.tolist() == list(range(1800, 2000))
    gap = 1800 - split.validation.max() - 1
    assert 0.9**gap < 0.2
    assert split.validation.min() - split.training.max() - 1 == gap
    assert len(split.units.take(split.validation).labels.unique()) < 400 / gap


def visits(rng, length):
    patient = np.repeat(np.arange(1000 // length), length)
    return rng.normal(size=(1000, 5))[patient] + 0.3 * rng.normal(size=(1000, 5)), rng.integers(2, size=1000)[
        patient
    ]


DEPENDENT = {
    "two series": lambda rng: (autoregressive(rng, 500, 8), autoregressive(rng, 500, 1)[:, 0] > 0),
    "short memory": lambda rng: (autoregressive(rng, 500, 3, 0.6), autoregressive(rng, 500, 1, 0.6)),
    "a walk by date": lambda rng: (
        pd.date_range("2022", periods=400).to_frame(),
        rng.normal(size=400).cumsum(),
    ),
    "noisy series with an index": lambda rng: (
        np.c_[np.arange(2000), autoregressive(rng, 2000, 4, 0.95) + 3 * rng.normal(size=(2000, 4))],
        rng.normal(size=2000),
    ),
    "classes that follow a clock alone": lambda rng: (
        np.c_[np.arange(1000), rng.normal(size=(1000, 3))],
        autoregressive(rng, 1000, 1, 0.95)[:, 0] > 0,
    ),
    "a noisy series by a clock": lambda rng: (
        np.c_[np.arange(2000), rng.normal(size=(2000, 3))],
        autoregressive(rng, 2000, 1, 0.95)[:, 0] + 2 * rng.normal(size=2000),
    ),
    "no target": lambda rng: autoregressive(rng, 200, 4),
    "short visits": lambda rng: visits(rng, 4),
    "long visits": lambda rng: visits(rng, 50),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependence_on_neighbours_is_found(rng, name):
    data = DEPENDENT[name](rng)
    assert units_of(data).kind == "blocks"
    assert units_of(data, ordered=False).kind == "rows"


def sorted_by(key, x, y):
    return x[np.argsort(key, kind="stable")], y[np.argsort(key, kind="stable")]


@pytest.mark.parametrize("rows", [60, 300, 3000])
def test_sorting_alone_is_no_dependence(rng, rows):
    x = rng.normal(size=(rows, 4))
    y = x[:, 0] + 0.05 * rng.normal(size=rows)
    classes = rng.integers(10, size=rows)
    clusters = x + 10 * rng.normal(size=(10, 4))[classes]
    grid = np.linspace(0, 6, rows)
    tables = [
        sorted_by(y, x, y),
        sorted_by(-y, x[:, :1], y),
        sorted_by(x[:, 0], x, y),
        sorted_by(classes * 7 % 10, clusters, classes),
        sorted_by(classes, clusters, np.eye(10)[classes]),
        sorted_by(classes + 10 * (np.arange(rows) % 2), clusters, classes),
        (np.c_[np.arange(rows), x], y),
        (grid, np.sin(grid) + 0.1 * rng.normal(size=rows)),
        (grid, np.sin(grid)),
        (np.arange(rows), grid + rng.normal(size=rows)),
        (
            np.c_[grid, np.sin(3 * grid), np.cos(grid)],
            np.sin(min(rows / 60, 5) * grid) + 0.3 * rng.normal(size=rows),
        ),
        sorted_by(y + 100 * (np.arange(rows) % 2), x, y),
    ]
    assert [units_of(each).kind for each in tables] == ["rows"] * len(tables)


@pytest.mark.parametrize("name", ["iris", "digits", "diabetes", "breast_cancer", "wine"])
def test_classic_tables_are_split_at_random(name):
    assert units_of(getattr(datasets, f"load_{name}")(return_X_y=True)).kind != "blocks"


def test_recordings_sorted_by_class_give_the_end_of_each_class(rng):
    y = np.repeat([2, 0, 1], 300)
    split = split_rows((autoregressive(rng, 900, 4, 0.9), y), 0.2)
    assert split.validation.tolist() == [row for row in range(900) if row % 300 >= 240]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0] * 10}, "needs more groups than 1"),
        ({"groups": [0] * 9}, r"groups must have shape \[10\]"),
        ({"groups": ["a"] * 9 + [None]}, r"groups\[9\] is missing"),
        ({"ordered": "date"}, "ordered must be True, False or None"),
        ({"test": 0.8}, "leaves none of the 10 rows"),
    ],
)
def test_bad_arguments_are_named(rng, options, message):
    with pytest.raises(ValueError, match=message):
        split_rows(rng.normal(size=(10, 2)), 0.2, **options)


def test_groups_are_labels_and_not_a_name(rng):
    with pytest.raises(TypeError, match=r"such as table\['patient'\]"):
        split_rows(rng.normal(size=(10, 2)), 0.2, groups="patient")
