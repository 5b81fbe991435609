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
from pyro_ib.cli.options import Inspection
from pyro_ib.cli.table_options import LaterReading
from pyro_ib.tables import files, readers
from pyro_ib.tables.columns import Column
from pyro_ib.tables.dialect import Dialect
from pyro_ib.tables.features import Features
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
    return Source(Inspection(table=path, **options), path)


def learnt(cells, **options):
    """Fit a table whose first column holds ``cells``."""
    table = pd.DataFrame({"a": cells, "b": np.arange(len(cells)) % 3})
    found = source(table.to_csv(index=False, sep=options.pop("sep", ",")), **options)
    return found, found.learn(np.arange(len(cells)))


def later(fitted, content, **options):
    """Return the features of a new file, by the layout as it comes back from JSON."""
    layout = Layout(**json.loads(json.dumps(fitted.layout())))
    return np.concatenate([x for _, x in layout.rows(LaterReading(**options), saved(content, "new.csv"), [])])


FORMS = {
    "aligned with spaces": (" " + CLEAN.replace(",", "   ").replace("\n", " \n "), {"name": "t.txt"}, ""),
    "separators after the rows": ("a,b,y\n" + BODY.replace("\n", ",\n"), {}, ""),
    "a comment in spaces": ("# made up\n" + CLEAN.replace(",", " "), {"name": "t.txt"}, "title"),
    "commas under the wrong extension": (CLEAN, {"name": "t.tsv"}, ""),
    "two colons": (CLEAN.replace(",", "::"), {"separator": "::"}, ""),
    "units": ("a,b,y\nkg,,EUR\n" + BODY, {"header_rows": 2}, ""),
    "two files joined": (CLEAN.replace("\n3.5", "\na,b,y\n3.5", 1), {}, "repeats of the header: 1"),
    "a title that holds the separator": ("Sales; by day, 2024\n\n" + CLEAN.replace(",", ";"), {}, "title"),
    "notes": (CLEAN + "\nSource: a survey, 2020\nNot audited\n", {"skip_footer": 2}, ""),
    "a long title": ("A line, of notes\n" * 25 + CLEAN.replace(",", ";"), {}, "title"),
    "many comments": ("% a\n" * 70 + CLEAN.replace(",", ";"), {"comment": "%"}, ""),
    "comments": ("# a, b, c\n" + CLEAN.replace("\n3.5", "\n# more\n3.5"), {}, "comment lines: 4"),
    "other comments": ("% a,b,c\n" + CLEAN.replace("\n3.5", "\n%1,2,3\n3.5"), {"comment": "%"}, ""),
    "skipped ends": ("1,2,3\n\n" + CLEAN + "9,9,9\n\n8,8,8\n\n", {"skip_rows": 2, "skip_footer": 2}, ""),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 9).replace("\n4", "\r4"), {}, ""),
    "quotes after a mark": ('\ufeff"a", "b","y"\n' + BODY, {}, ""),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, ""),
    "cp1252": (("Résumé\n" + CLEAN).encode("cp1252"), {"encoding": "cp1252"}, "Résumé"),
    "R": (
        '"a" "b" "y"\n' + "".join(f'"{i}" {" ".join(r)}\n' for i, r in enumerate(ROWS)),
        {"name": "t.txt"},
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
        ((CLEAN + "é,1,2\n").encode("latin-1"), {}, "not text in utf-8, near.*xe9,1,2.*--encoding"),
        (CLEAN.encode("utf-16-le"), {}, "is not text.*--encoding"),
        (CLEAN.replace("\n2.5", '\n"2.5', 1), {}, "above line 31, a quote does not close"),
        (CLEAN.replace("\n2.5,", "\n", 1), {}, "at line 4.*--skip-footer"),
        ("a,b,c,y\n" + BODY, {}, "at line 1, the row that starts with 'a' has 4 cells"),
        (CLEAN + "1,2,3,4,5,6,7,8,9\n" + BODY * 3, {}, "line 32.* 9 cells"),
        (CLEAN + BODY * 3 + "1,2,3,4,5,6,7,8,9\n", {}, "line 122 has 9 cells"),
        ("a,b,y\nkg,,EUR\n" + BODY, {}, "line 2, 'kg'.*--header-rows 2"),
        ("a,b\nDo you?,Why?\nq1,q2\n" + "never,car\noften,bus\n" * 15, {}, "--header-rows 3"),
        (CLEAN.replace("y\n0.5", "y\nabout 2.53"), {}, "data row 1 has 'about 2.53'"),
        ("a,b\n" + "".join(f"{'<' * (i % 3 == 0)}{i}.5,1\n" for i in range(30)), {}, "has '<0.5'"),
        ("a,b\nx,about 2.53\n" + "".join(f"y,{i}.5\n" for i in range(30)), {}, "row 1 has 'about 2.53'"),
        ("2019,2020,2021\n" + BODY, {"target": "-1"}, "--header or --no-header"),
        ("400,450,500\n" + BODY, {"target": "2"}, "--header or --no-header"),
        (CLEAN + "1.5,2\n", {}, "at line 32"),
        (CLEAN + "\nSource: a survey, 2020\nNot audited\n", {}, "line 33; --skip-footer 2"),
        (CLEAN + ",,\nNot audited,,\n", {}, "'Not audited' at line 33; --skip-footer 1"),
        ("a,b\n1:02:10,1\n58:30,2\n", {}, "row 2 has '58:30'.*hours or minutes"),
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


@pytest.mark.parametrize("options", [{"target": "2021"}, {"target": "-1", "header": True}])
def test_a_header_may_be_numbers(options):
    found = source(f"2019,2020,2021\n{BODY}", **options)
    assert (len(found), found.target) == (30, "2021")
    assert len(source(BODY, target="-1")) == 30


def test_numpys_header_names_the_columns():
    np.savetxt("t.txt", np.array(ROWS, float), header="a b y")
    found = source(None, "t.txt", target="y")
    assert (len(found), found.table.columns) == (30, ["a", "b", "y"])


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
        (["1970-02", "03/1970", "Apr 1970", "1970Q3"], [31, 59, 90, 181]),
        (
            ["1 days 00:00:02", "2 days", "PT1M", *(f"1h {i}m" for i in range(9))],
            [86402, 172800, 60, *range(3600, 4140, 60)],
        ),
        (
            ["P1W", "P2DT3H", "PT1M30.5S", *(f"PT{i}H" for i in range(9))],
            [604800, 183600, 90.5, *range(0, 9 * 3600, 3600)],
        ),
        (["0:30:00", "36:15:00", "2:00.5"], [1800, 130500, 120.5]),
        (["0:30", "36:15"], [1800, 130500]),
        (["06.00.00", "12.45.00"], [0.25, 0.53125]),
        (["01.02.70", "02.02.70"], [31, 32]),
        (["1970-01-02 06.00.00", "03.01.1970 12.00", "1970-01-01 00:00:43.20"], [1.25, 2.5, 0.0005]),
        (["$ -", "($1,200.50)", "$3.00"], [0, -1200.5, 3]),
    ],
)
def test_spellings(cells, expected):
    column = Column(pd.Series(cells))
    np.testing.assert_allclose(column.values(column.kind()), expected)


@pytest.mark.parametrize("code", ["P{}", "p{:03}", "PT{}", "P1.{}", "P1D{}", "PT1H{}", "PT{}.5H"])
def test_a_code_that_starts_like_an_iso_duration_is_a_category(code):
    table = pd.DataFrame({"product": [code.format(row % 20) for row in range(200)]})
    features = Features.learn(table, np.arange(200))
    assert features.columns["product"].format.kind == "category"
    assert len(np.unique(features(table), axis=0)) == 20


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
    assert getattr(found.features.columns["a"].encoder, "levels", None) == levels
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
    monkeypatch.setattr(readers, "PIECE_ROWS", 2)
    found, x = learnt(["01/02/2024", "25/03/2024", "02/06/2024"])
    np.testing.assert_array_equal(later(found, "a,b\n" + "01/02/2024,0\n" * 5), x[[0] * 5])
    with one_line_error("'01/02/2024'.*--dates"):
        later(found, "a,b\n" + "01/02/2024,0\n" * 5 + "03/25/2024,1\n")
    with one_line_error(r"data row 6 has 'soon' \(line 7\)"):
        later(found, "a,b\n" + "01/02/2024,0\n" * 5 + "soon,1\n")


def test_a_wide_file_is_read_in_small_pieces_and_handed_on_in_large_ones(monkeypatch):
    monkeypatch.setattr(readers, "PIECE_CELLS", 1)
    path = saved(CLEAN + BODY * 9)
    assert max(map(len, readers.text_rows(path, Dialect(), ","))) == readers.TOP_LINES
    (piece,) = files.open_table(path).pieces()
    assert list(piece["y"]) == [row[2] for row in ROWS] * 10


def test_a_later_table_of_one_row_may_have_a_title():
    found, x = learnt(list("123456"))
    np.testing.assert_array_equal(later(found, "Export, by hand\na;b\n1;0\n"), x[:1])


def test_blank_rows_keep_their_place_in_new_tables():
    found, x = learnt(list("123456"))
    np.testing.assert_array_equal(later(found, "a,b\n1,0\n,\n\n2,1\n,\n")[[0, 2]], x[:2])
    assert len(later(found, "a,b\n1,0\n,\n\n2,1\n,\n")) == 4


@pytest.mark.parametrize(("cells", "new"), [(list("123456"), ""), (["red", "blue"] * 3, "green")])
def test_a_later_column_that_says_nothing_is_refused(cells, new):
    found, _ = learnt(cells)
    assert len(later(found, f"a,b\n{new},1\n")) == 1
    with one_line_error("column 'a' is blank.* all 5 rows.*--unknown"):
        later(found, "a,b\n" + f"{new},1\n" * 5)
    assert len(later(found, "a,b\n" + f"{new},1\n" * 5, unknown=["a"])) == 5


def test_a_column_that_was_mostly_blank_may_be_so_again():
    found, _ = learnt(["1", "2", *[""] * 18])
    assert len(later(found, "a,b\n" + ",1\n" * 20)) == 20


def test_a_running_number_is_left_out_in_any_order_unless_it_is_declared():
    for cells in (
        np.arange(40) + 1001,
        900 - 10 * np.arange(40),
        np.r_[5, 0:80],
        np.random.default_rng(0).permutation(60)[:50],
    ):
        assert learnt(cells)[0].features.left_out == {"a": "a running number"}
        assert not learnt(cells, numeric=["a"])[0].features.left_out
    assert not learnt(np.arange(40) ** 2)[0].features.left_out


def test_every_category_that_repeats_stays_apart(monkeypatch):
    monkeypatch.setattr("pyro_ib.tables.features.MOST_LEVELS", 256)
    found, x = learnt([f"town{i}" for i in range(600)] * 3)
    assert found.spans["a"] == slice(0, 256)
    assert len(np.unique(x[:, :256], axis=0)) >= 598
    assert not later(found, "a,b\nnew,0\n")[:, :256].any()


def test_formulas_without_values_are_refused():
    pd.DataFrame({"a": [1, 2, 3], "b": ["=A2*2", "=A3*2", "=A4*2"]}).to_excel("t.xlsx", index=False)
    with one_line_error("column 'b' holds formulas"):
        source(None, "t.xlsx")
    assert len(source(None, "t.xlsx", drop=["b"])) == 3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{'<' * (i % 4 == 1)}{i}.5" for i in range(40)], "numbers, but data row 2 has '<1.5'"),
        ([f"{i}.50{'-' * (i % 5 > 0)}" for i in range(40)], "numbers, but data row 2 has '1.50-'"),
        ([str(i % 15) if i % 3 else "low" for i in range(90)], "numbers, but data row 1 has 'low'"),
        (["<0.5"] * 30 + ["0.7", "1.2", "2.5"] * 3, "numbers, but data row 1 has '<0.5'"),
        ([f"{i}-{i + 5}" for i in range(40)], "seldom repeat"),
        ([*map(str, range(30)), "1e7", "31"], "data row 31 has '1e7', far from all"),
    ],
)
def test_a_measured_target_with_odd_cells_is_refused(cells, message):
    with one_line_error(message):
        read_target(pd.Series(cells), None, Style())


def test_a_nodes_label_is_its_name():
    names = [f"{first} {last}" for first in "ABCDEF" for last in "UVWXYZ"]
    found = source(pd.DataFrame({"Id": range(36), "Label": names}).to_csv(index=False), id="Id")
    assert found.learn(np.arange(36), needed=False).shape == (36, 0)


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


@pytest.mark.parametrize(
    ("name", "content", "column", "options"),
    [
        ("new.smi", "CCO\tethyl alcohol\nCCCl\t1,2\n", "smiles", {}),
        ("new.smi", "SMILES Name\nCCO a\nCCCl b\n", "smiles", {}),
        ("new.smi", "CCO\nCCCl\n", "smiles", {}),
        ("new.txt", "CCO\nCCCl\n", "smiles", {"header": False}),
        ("new.csv", "CCO,a,b\nCCCl,c,d\n", "0", {"header": False}),
        ("new.csv", "a,CCO\nb,CCCl\n", "smiles", {"header": False}),
    ],
)
def test_later_molecules_need_no_header(name, content, column, options):
    layout = Layout(**source("name,smiles,y\na,C,1\nb,N,2\n", target="y").layout())
    ((_, cells),) = layout.column(LaterReading(**options), saved(content, name), column)
    assert list(cells) == ["CCO", "CCCl"]
