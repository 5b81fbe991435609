"""Odd but ordinary files give the right values, a notice, or a refusal that says what to do."""

import gzip
import json
import re
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from pyro_ib.cli.inputs import Source
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.options import Job
from pyro_ib.cli.table_tasks import ViewsTask
from pyro_ib.tables import files
from pyro_ib.tables.cells import Column
from pyro_ib.tables.edges import node_ids, read_edges
from pyro_ib.tables.features import Features
from pyro_ib.tables.records import Dialect
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_target
from tests.cases import one_line_error

ROWS = [[f"{i % 7}.5", str(3 * i % 11), f"{i}.25"] for i in range(30)]
BODY = "".join(",".join(row) + "\n" for row in ROWS)
CLEAN = "a,b,y\n" + BODY


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="t.csv"):
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def source(content, name="t.csv", **options):
    path = Path(name) if content is None else saved(content, name)
    return Source(Job("fit", "vib", path, **options).checked(), path)


def learnt(cells, **options):
    """Fit a table whose first column holds ``cells``."""
    table = pd.DataFrame({"a": cells, "b": np.arange(len(cells)) % 3})
    found = source(table.to_csv(index=False, sep=options.pop("sep", ",")), **options)
    return found, found.learn(np.arange(len(cells)))


def later(fitted, content, **options):
    """Return the features of a new file, by the layout as it comes back from JSON."""
    layout, job = Layout(**json.loads(json.dumps(fitted.layout()))), Job("predict", "", **options)
    return np.concatenate([x for _, x in layout.pieces(job, layout.open(job, saved(content, "new.csv")))])


FORMS = {
    "aligned with spaces": (" " + CLEAN.replace(",", "   ").replace("\n", " \n "), {}, ""),
    "NumPy": ("# " + CLEAN.replace(",", " "), {"categorical": ["a"]}, ""),
    "separators after the rows": ("a,b,y\n" + BODY.replace("\n", ",\n"), {}, ""),
    "a comment in spaces": ("# made up\n" + CLEAN.replace(",", " "), {}, "title"),
    "two colons": (CLEAN.replace(",", "::"), {"separator": "::"}, ""),
    "units": ("a,b,y\nkg,,EUR\n" + BODY, {}, "line 2, a second header row"),
    "notes": (CLEAN + "\nSource: a survey, 2020\nNot audited\n", {}, "2 notes"),
    "padded note": (CLEAN + "Not audited,,\n", {}, "1 notes"),
    "comments": ("# a, b, c\n" + CLEAN.replace("\n3.5", "\n# more\n3.5"), {}, "comment lines: 4"),
    "other comments": ("% a,b,c\n" + CLEAN.replace("\n3.5", "\n%1,2,3\n3.5"), {"comment": "%"}, ""),
    "skipped ends": ("1,2,3\n\n" + CLEAN + "9,9,9\n\n8,8,8\n\n", {"skip_rows": 2, "skip_footer": 2}, ""),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 9).replace("\n4", "\r4"), {}, ""),
    "quotes after a mark": ('\ufeff"a" ,"b","y"\n' + BODY, {}, ""),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, ""),
    "cp1252": (("Résumé\n" + CLEAN).encode("cp1252"), {"encoding": "cp1252"}, "Résumé"),
    "R": (
        '"a" "b" "y"\n' + "".join(f'"{i}" {" ".join(r)}\n' for i, r in enumerate(ROWS)),
        {},
        "one name short",
    ),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "t.csv.gz"}, ""),
}


@pytest.mark.parametrize("target", ["y", "-1"])
@pytest.mark.parametrize("form", FORMS)
def test_the_cells_are_those_of_the_clean_file(form, target):
    content, options, notice = FORMS[form]
    found = source(content, target=target, **options)
    assert (found.inputs.columns, found.target) == (["a", "b"], "y")
    assert np.transpose([found.table.cells[name] for name in "aby"]).tolist() == ROWS
    assert notice in " ".join(found.notices)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ((CLEAN + "é,1,2\n").encode("latin-1"), {}, "line 32 is not text.*--encoding"),
        (CLEAN.encode("utf-16-le"), {}, "line 1 is not text.*--encoding"),
        (CLEAN.replace("\n2.5", '\n"2.5', 1), {}, "line 4 has a quote"),
        (CLEAN.replace("\n2.5,", "\n", 1), {}, "at line 4.*--skip-footer"),
        ("a,b,c,y\n" + BODY, {}, "at line 1, the row that starts with 'a' has 4 cells"),
        (CLEAN + "1.5,2\n", {}, "at line 32"),
        (CLEAN + "Total,1,2\n", {}, "line 32.*--skip-footer"),
        (CLEAN + "mean,1,2\n", {}, r"'mean' \(line 32\).*--skip-footer"),
        ("a;b\n1.250;1\n955;2\n", {}, "'1.250'; give --decimal"),
        ("a\tb\n1.250\t1\n955\t2\n", {}, "'1.250'; give --decimal"),
        ("a,b\n" + "".join(f"{i} mW,1\n" for i in range(30)) + "3 MW,1\n", {}, "in 'mW'.*'3 MW'"),
        (CLEAN, {"sheet": "1"}, "--sheet does not apply"),
        (CLEAN, {"encoding": "rot13"}, "--encoding 'rot13' is not known"),
        ("mW,MW\n1,2\n3,4\n", {"target": "mw"}, "did you mean 'mW' or 'MW'"),
    ],
)
def test_a_refusal_names_the_place_and_the_option(content, options, message):
    with one_line_error(message):
        source(content, **options).learn(np.arange(2))


@pytest.mark.parametrize(
    ("header", "target"), [("2019,2020,2021", "2021"), ("1990,2000,2010", "-1"), ("400,450,500", "2")]
)
def test_a_header_may_be_numbers(header, target):
    found = source(f"{header}\n{BODY}", target=target)
    assert (len(found), found.target) == (30, header.split(",")[-1])
    assert len(source(BODY, target="-1")) == 30


def test_a_cell_may_start_with_a_hash():
    found = source("#1,5\n#2,6\n#3,7\n")
    assert list(found.table.cells["0"]) == ["#1", "#2", "#3"]
    assert source("#,b,y\n" + BODY).table.columns == ["#", "b", "y"]


def test_tabs_part_cells_that_hold_commas():
    found = source("tags\ty\n" + "".join(f"1,{i},3\t{i}\n" for i in range(30)))
    assert list(found.table.cells["tags"][:2]) == ["1,0,3", "1,1,3"]


def test_a_sheet_is_chosen_and_its_errors_are_blanks():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"about": ["nothing"]}).to_excel(book, sheet_name="Cover")
        pd.DataFrame({"a": ["#N/A", 1.125, "#DIV/0!", 2], "b": [1, 2, 3, 4]}).to_excel(
            book, sheet_name="Data", index=False
        )
    for sheet in ("data", "1"):
        found = source(None, "t.xlsx", sheet=sheet, target="a", task="regression")
        np.testing.assert_array_equal(found.labels("regression")[0], [np.nan, 1.125, np.nan, 2])
    assert "--sheet chooses another" in source(None, "t.xlsx").notices[0]
    with one_line_error(r"it has \['Cover', 'Data'\]"):
        source(None, "t.xlsx", sheet="Sums")


@pytest.mark.parametrize("index", ["__index_level_0__", "visit"])
def test_a_pandas_index_is_no_feature(index):
    about = f", KV_METADATA {{pandas: '{json.dumps({'index_columns': [index]})}'}}" * (index == "visit")
    rows = f"SELECT i % 5 AS a, i / 2 AS y, i % 9 AS {index} FROM range(30) t(i)"
    duckdb.sql(f"COPY ({rows}) TO 't.parquet' (FORMAT parquet{about})")
    found = source(None, "t.parquet", target="-1")
    assert (found.inputs.columns, found.target) == (["a"], "y")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([f"{i},5 km/h" for i in range(12)], np.arange(12) + 0.5),
        (["1970-02", "03/1970", "Apr 1970", "1970Q3", "1970M01"], [31, 59, 90, 181, 0]),
        (["06.00.00", "12.45.00"], [0.25, 0.53125]),
        (["01.02.70", "02.02.70"], [31, 32]),
        (["1970-01-02 06.00.00", "03.01.1970 12.00", "1970-01-01 00:00:43.20"], [1.25, 2.5, 0.0005]),
        (["$ -", "($1,200.50)", "$3.00"], [0, -1200.5, 3]),
    ],
)
def test_spellings(cells, expected):
    column = Column(pd.Series(cells))
    np.testing.assert_allclose(column.values(column.kind(), Style()), expected)


def test_the_users_marks_are_blanks_now_and_later():
    found, x = learnt(["-999", "-999.0", "unknown", "NA", *"123456"], missing=["-999", "Unknown"])
    assert list(x[:, 1]) == [1] * 4 + [0] * 6
    np.testing.assert_array_equal(later(found, "a,b\n-999,0\n"), x[:1])


@pytest.mark.parametrize(
    ("cells", "options", "levels", "notice"),
    [
        (["mW", "MW"], {}, ["MW", "mW"], ""),
        (["AAA", "Aaa", "aaa"], {}, ["AAA", "Aaa", "aaa"], ""),
        (["Red", "RED", "blue"], {}, ["red", "blue"], "merged 'RED' = 'Red'"),
        (["Red", "RED"], {"categorical": ["a"]}, ["RED", "Red"], ""),
        (["NA", "", "EU"], {}, ["", "eu"], "merged '' = 'NA'"),
        (["NA", "", "EU"], {"missing": [""]}, ["", "eu", "na"], ""),
        ([str(10**18 + i) for i in range(2)], {}, [str(10**18), str(10**18 + 1)], ""),
        (["1", "2", "2b"], {}, ["1", "2", "2b"], "mostly numbers.*data row 3 has '2b'"),
        (["01", "1", "2"], {}, None, "'01', '1' are read as one number"),
    ],
)
def test_a_features_values_are_kept_apart_or_the_merge_is_told(cells, options, levels, notice):
    found, x = learnt(cells * 9, **options)
    assert found.features.columns["a"].get("levels") == levels
    assert re.search(notice, " ".join(found.notices)) if notice else not found.notices
    np.testing.assert_array_equal(later(found, f"a,b\n{cells[1]},1\n"), x[1:2])


@pytest.mark.parametrize(
    "labels", [["AA", "Aa", "aa"], ["01", "1", "2"], [str(10**18 + i) for i in range(3)], ["+1", "1", "2"]]
)
@pytest.mark.parametrize("task", [None, "classification"])
def test_labels_are_never_merged(labels, task):
    y, classes = read_target(pd.Series(labels * 5), task, Style())
    assert [classes[number] for number in y] == labels * 5


@pytest.mark.parametrize("labels", [["EU", "NA", "US"], ["1", "None", "2"]])
def test_a_label_that_looks_blank_is_named_and_can_be_kept(labels):
    cells, notices = pd.Series(labels * 5), []
    assert len(read_target(cells, None, Style(), notices)[1]) == 2
    assert re.search(f"'{labels[1]}' as blank.*--missing ''", notices[-1])
    assert set(read_target(cells, "classification", Style(missing=[""]))[1]) == set(labels)


def test_a_cell_means_what_it_meant_at_the_fit():
    found, x = learnt(["1.250", "2,5", "955"], sep=";")
    np.testing.assert_array_equal(later(found, "a;b\n1.250;0\n"), x[:1])
    np.testing.assert_array_equal(later(found, "a,b\n1250.0,0\n2.5,1\n"), x[:2])
    for content in ("a;b\n1.250;0\n2.5;1\n", "a,b\n1.250,0\n"):
        with one_line_error("'1.250'.*--decimal"):
            later(found, content)
    np.testing.assert_array_equal(later(found, "a;b\n2.500;1\n", decimal="."), x[1:2])


def test_a_date_means_what_it_meant_at_the_fit_however_far_the_other_rows(monkeypatch):
    monkeypatch.setattr(files, "PIECE_ROWS", 2)
    found, x = learnt(["01/02/2024", "25/03/2024", "02/06/2024"])
    np.testing.assert_array_equal(later(found, "a,b\n" + "01/02/2024,0\n" * 5), x[[0] * 5])
    with one_line_error("'01/02/2024'.*--dates"):
        later(found, "a,b\n" + "01/02/2024,0\n" * 5 + "03/25/2024,1\n")
    with one_line_error(r"data row 6 has 'soon' \(line 7\)"):
        later(found, "a,b\n" + "01/02/2024,0\n" * 5 + "soon,1\n")


def test_blank_rows_keep_their_place_in_new_tables_and_in_views():
    found, x = learnt(list("123456"))
    np.testing.assert_array_equal(later(found, "a,b\n1,0\n,\n\n2,1\n,\n")[[0, 2]], x[:2])
    assert len(later(found, "a,b\n1,0\n,\n\n2,1\n,\n")) == 4
    views = [
        saved("a,b\n" + "".join(",\n" if i == gap else f"{i},{i % 2}\n" for i in range(40)), f"{gap}.csv")
        for gap in (3, 30)
    ]
    cells = [each.table.cells["a"].to_numpy() for each in ViewsTask(Job("fit", "mib", None, *views)).sources]
    assert list(np.flatnonzero(cells[0] != cells[1])) == [3, 30]


def test_a_nodes_label_is_its_name_and_ids_stay_apart():
    names = [f"{first} {last}" for first in "ABCDEF" for last in "UVWXYZ"]
    found = source(
        pd.DataFrame({"Id": [1, "1.0", "01", *range(2, 35)], "Label": names}).to_csv(index=False), id="Id"
    )
    assert found.learn(np.arange(36), needed=False).shape == (36, 0)
    ids = node_ids(found.table, "Id")
    assert read_edges(saved("1,1.0\n01,2.0\n", "e.csv"), ids, Dialect())[0].tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("mark", [" ", ",", "\t"])
@pytest.mark.parametrize(
    "rows", ["a b c d/b c/c d a", "a b/b c d/c d/d a", "a b c/b c d/c d a", "a/b c d/c a b"]
)
def test_an_adjacency_list_is_not_taken_for_edges(rows, mark):
    with one_line_error("adjacency list"):
        read_edges(saved(rows.replace(" ", mark).replace("/", "\n")), pd.Index(list("abcd")), Dialect())


@pytest.mark.parametrize(
    "rows",
    [
        "1 2 1/2 3 1/3 1 1",
        "# From To/1 2 {}/2 3 {'w': 2}/3 1 {}",
        "u,v/1,2/2,3/3,1",
        "1 2/# and the rest/2 3/3 1",
        "Ends,Ends/from,to/1,2/2,3/3,1",
    ],
)
def test_edges_may_have_more_cells(rows):
    edges, _ = read_edges(saved(rows.replace("/", "\n")), pd.Index(list("123")), Dialect())
    assert edges.tolist() == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize("zeros", [0, 0.7, 0.95])
def test_an_outlier_or_an_offset_leaves_the_other_rows_as_they_were(zeros):
    rng = np.random.default_rng(0)
    clean = pd.DataFrame({"a": rng.uniform(1, 2, 400) * (np.arange(400) >= 400 * zeros)})
    wild, notices = pd.concat([clean, pd.DataFrame({"a": [9999]})]), []
    expected = Features.learn(clean, np.arange(400))(clean)
    np.testing.assert_allclose(
        Features.learn(wild, np.arange(401), notices=notices)(clean), expected, atol=1e-6
    )
    assert "data row 401 has '9999.0'" in notices[0]
    shifted = Features.learn(clean + 1.7e9, np.arange(400))(clean + 1.7e9)
    np.testing.assert_allclose(shifted, Features.learn(clean + 1, np.arange(400))(clean + 1), atol=1e-4)
    assert read_target(pd.Series(["1700000000.25", "1e-19"]), None, Style())[0].tolist() == [
        1700000000.25,
        1e-19,
    ]


def test_names_in_another_case_are_each_folded_once(monkeypatch):
    calls, wanted = [], [f"x{i}" for i in range(100)]
    monkeypatch.setattr(files, "key", lambda name: calls.append(name) or name.lower())
    assert list(files.Names(map(str.upper, wanted), "t").each(wanted).values()) == [n.upper() for n in wanted]
    assert len(calls) == 200
    with one_line_error("one column, 'MW', for"):
        files.Names(["MW"], "t").each(["mW", "MW"])
