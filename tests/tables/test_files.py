"""Tables as people save them give the clean table's features, or an error that names the cause."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from pyro_ib.tables import files
from pyro_ib.tables.columns import Column
from pyro_ib.tables.features import Features, file_style
from pyro_ib.tables.style import Style
from pyro_ib.tables.targets import read_target
from tests.cases import one_line_error, shop


def features(path):
    table = files.read_table(path)
    cells = table.cells
    learnt = Features.learn(
        cells, np.arange(len(cells)), file_style(cells, Style(separator=table.separator)), piecewise=True
    )
    return learnt(cells)


def text(table=None, **options):
    return (shop() if table is None else table).to_csv(index=False, **options)


SAVED_AS = {
    "semicolons": text(sep=";", decimal=","),
    "semicolons under a title": "Sales, 2024\n\n" + text(sep=";", decimal=","),
    "tabs": text(sep="\t"),
    "bom and crlf": "\ufeff" + text(lineterminator="\r\n"),
    "empty rows": "\n" + text().replace("\n", "\n\n,,,,,,\n", 3) + "\n\n",
    "dashes": text().replace("\n", "\n,-,-,,-,,\n", 1),
    "title": "Sales\nMade on 3 May\n\n" + text(),
    "padded title": "Sales,,,,,,\nMade,today,,,,,\n" + text(),
    "upper case": text().upper(),
    "spaces": text().replace(",", " , "),
    "NA": text(na_rep="NA"),
    "day first": text(date_format="%d/%m/%Y"),
    "month first": text(date_format="%m/%d/%y"),
    "dots": text(date_format="%d.%m.%Y"),
    "month names": text(date_format="%b %d, %Y"),
    "short month names": text(date_format="%d-%b-%y"),
    "money": text(shop().assign(price=shop()["price"].map("${:,.2f}".format))),
    "yes and no": text().replace("True", "Yes").replace("False", "no"),
    "trailing separators": text().replace("\n", ",\n"),
    "the index": shop().to_csv(),
}


@pytest.mark.parametrize("form", [*SAVED_AS, ".xlsx", ".parquet"])
def test_a_table_reads_the_same_however_it_was_saved(form, tmp_path):
    (tmp_path / "a=b").mkdir()
    clean, other = tmp_path / "clean.csv", tmp_path / "a=b" / f"[other]{form if form[0] == '.' else '.csv'}"
    clean.write_text(text())
    if form == ".xlsx":
        shop().to_excel(other, index=False, startrow=2)
    elif form == ".parquet":
        duckdb.read_csv(str(clean)).write_parquet(str(other))
    else:
        other.write_text(SAVED_AS[form], newline="")
    np.testing.assert_allclose(features(other), features(clean), atol=1e-6)


def test_each_kind_of_column_gets_its_features_from_the_training_rows_alone():
    table = shop().assign(same=1, note=[f"{'red' if i % 2 else 'blue'} no {i}" for i in range(80)])
    learnt = Features.learn(table, np.arange(40))
    assert learnt.left_out == {"order id": "an id", "same": "constant"}
    x, spans, price = learnt(table), learnt.spans, table["price"]
    scaled = (price - price[:40].mean()) / price[:40].std(ddof=0)
    np.testing.assert_allclose(x[:, spans["price"]][:, 0], scaled / np.hypot(1, scaled / 5), 1e-5)
    assert list(x[:, spans["weight"]][:, -1]) == list(table["weight"].isna())
    assert learnt.columns["note"].encoder.words == ["blue", "red"]
    assert not learnt(table.assign(colour="new").iloc[:, ::-1])[:, spans["colour"]].any()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "-2", "3,25"], [1234.5, -2, 3.25]),
        (["1,234.5", "(2)", "1e3", "-"], [1234.5, -2, 1000, 0]),
        (["1,234.5", "-2", "n.a.", "-", "#DIV/0!"], [1234.5, -2, np.nan, np.nan, np.nan]),
        (["1 234", "12 %", "€5", "0,125"], [1234, 0.12, 5, 0.125]),
        (["13/02/1970", "01/02/1970 12:00", "1970-01-03T06:00:00+06:00"], [43, 31.5, 2]),
    ],
)
def test_values(cells, expected):
    column = Column(pd.Series(cells))
    np.testing.assert_allclose(column.values(column.kind()), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "is empty"),
        ("a,b\n1,01/02/2024\n2,03/04/2024\n", "read both ways, such as '01/02/2024'"),
        ("a,b\n1,13/02/2024\n2,03/14/2024\n", "mixes day-first and month-first"),
        ("a;b\n1;1,234\n2;5,678\n", "read both ways, such as '1,234'"),
        ("a;b\n1;1,5\n2;5.25\n", "mixes decimal points"),
        ("a,b\n1,2\n3,inf\n", "'b' has an infinite value in data row 2"),
        ("a,b\n" + "".join(f"{i},{i}\n" for i in range(20)) + "1,7 kg\n", "data row 21 has '7 kg'"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n9,1,2\n", "starts with '4' has 2 cells"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "row of totals"),
        ("a,b\ncafé,1\n".encode("latin-1"), "not text in utf-8"),
    ],
)
def test_what_cannot_be_read_for_certain_is_named(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with one_line_error(message):
        features(tmp_path / "t.csv")


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_ROWS", "MOST_COLUMNS", "MOST_CELLS"])
def test_each_limit_is_refused(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(files, limit, 5)
    (tmp_path / "t.csv").write_text(text())
    with one_line_error("over the limit"):
        files.read_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("cells", "task", "classes"),
    [
        (["b", "Aa", "aA ", "?"], None, ["Aa", "aA", "b"]),
        (["10", "2.0", "2", "10"], None, ["2", "10"]),
        (["Yes", "No", "Yes"], None, ["No", "Yes"]),
        (["1.5", "2", "2"], None, None),
        (["1", "2", "2"], "regression", None),
        (list("123456"), "classification", list("123456")),
    ],
)
def test_the_task_is_inferred_or_given(cells, task, classes):
    assert read_target(pd.Series(cells), task, Style())[1] == classes
