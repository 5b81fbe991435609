"""Every form of a file of edges gives the graph that networkx wrote, or a refusal that names the cause."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import io

from pyro_ib.tables.dialect import Dialect
from pyro_ib.tables.edges import read_edges
from pyro_ib.tables.style import Style
from tests.cases import one_line_error, run

GRAPH = nx.DiGraph([(i, (i * j + 1) % 12, {"weight": i + j / 4}) for i in range(12) for j in (2, 3)])
MATRIX = nx.to_pandas_adjacency(GRAPH, range(12))
LIST = nx.to_pandas_edgelist(GRAPH)
WRITERS = {
    "e.graphml": lambda path: nx.write_graphml(GRAPH, path),
    "e.gexf": lambda path: nx.write_gexf(GRAPH, path),
    "e.gml": lambda path: nx.write_gml(GRAPH, path),
    "dicts.txt": lambda path: nx.write_edgelist(GRAPH, path),
    "weighted.edgelist.gz": lambda path: nx.write_weighted_edgelist(GRAPH, path),
    "e.mtx": lambda path: io.mmwrite(path, nx.to_scipy_sparse_array(GRAPH, range(12))),
    "bare.csv": lambda path: MATRIX.to_csv(path, index=False, header=False),
    "numpy.txt": lambda path: np.savetxt(path, MATRIX),
    "labelled.csv": lambda path: MATRIX.iloc[::-1].to_csv(path),
    "header.tsv": lambda path: MATRIX.iloc[::-1, ::-1].to_csv(path, index=False, sep="\t"),
    "index.csv": lambda path: LIST.to_csv(path),
    "german.csv": lambda path: LIST.iloc[:, ::-1].to_csv(path, index=False, sep=";", decimal=","),
    "e.xlsx": lambda path: LIST.to_excel(path, index=False, startrow=2),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, ids, text=None, directed=True):
    if text is not None:
        Path(name).write_text(text.replace("/", "\n"))
    return read_edges(
        Path(name), pd.Index(list(map(str, ids)), dtype=object), Dialect(), Style(), directed, []
    )


@pytest.mark.parametrize("name", WRITERS)
def test_the_edges_and_their_weights_are_the_graphs(name):
    WRITERS[name](name)
    ids = np.roll(np.arange(12), 5)
    ends, weights = read(name, ids)
    assert sorted(zip(*ids[ends], weights, strict=True)) == sorted(GRAPH.edges(data="weight"))


@pytest.mark.parametrize(("directed", "edges"), [(False, 2), (True, 4)])
def test_a_symmetric_matrix_goes_both_ways(directed, edges):
    text = "%%MatrixMarket matrix coordinate pattern symmetric/3 3 2/2 1/3 1/"
    assert read("e.mtx", "123", text, directed).ends.shape == (2, edges)
    with one_line_error("extension .mtx"):
        read("e.txt", "123", text)
    with one_line_error("each of the 4 nodes"):
        read("e.mtx", "1234")


@pytest.mark.parametrize(
    "text",
    [
        "1 2 1/2 3 1/3 1 1",
        "# From To/1 2 {}/2 3 {'w': 2, 'v': 1.5}/3 1 {}",
        "u,v/1,2/2,3/3,1",
        "A title//u,v/1,2/2,3/3,1",
        "% 3 3 3/1 2/# and the rest/2 3/3 1",
        "Ends,Ends/from,to/1,2/2,3/3,1",
        "1.0\t2/2\t3/3\t1",
    ],
)
def test_comments_and_headers_are_no_edges(text):
    assert read("e.txt", "123", text).ends.tolist() == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize("end", ["", " {}"])
def test_an_id_may_start_with_a_hash(end):
    assert read("e.txt", ["#a", "#b", "c"], f"#a #b{end}/#b c{end}").ends.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize("mark", [" ", ",", "\t"])
@pytest.mark.parametrize(
    "text", ["a b c d/b c/c d a", "a b/b c d/c d/d a", "a b c/b c d/c d a", "a/b c d/c a b"]
)
def test_an_adjacency_list_is_not_taken_for_edges(text, mark):
    with one_line_error("adjacency list"):
        read("e.txt", "abcd", text.replace(" ", mark))


def test_an_adjacency_list_is_read_under_its_own_extension():
    assert read("e.adjlist", "abc", "a b c/c b").ends.tolist() == [[0, 0, 2], [1, 2, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,0.5/2,3,-1", "from '2' to '3' has the weight -1"),
        ("p,q/r,s/1,2", "line 2 names the node 'r'"),
        ("1 2 {'weight': np.float64(1)}", "write it with data"),
        ("1,2/2,9", "line 2 names the node '9'"),
        ("0,1,0,0,0,0,0,0,0,1/" * 10, "adjacency matrix"),
    ],
)
def test_what_is_no_graph_of_these_nodes_is_refused(text, message):
    with one_line_error(message):
        read("e.csv", range(9)[1:] if "9" in text else range(30), text)


def test_the_command_fits_with_the_weights_and_asks_for_them_again():
    pd.DataFrame({"id": range(24), "a": np.arange(24) % 5, "y": list("ab") * 12}).to_csv("n.csv", index=False)
    ring = pd.DataFrame({"source": range(24), "target": np.roll(range(24), 1), "weight": [1, 9] * 12})
    ring.to_csv("e.csv", index=False)
    ring.assign(weight=[9, 1] * 12).to_csv("other.csv", index=False)
    ring.drop(columns="weight").to_csv("bare.csv", index=False)
    assert "24 weighted edges" in run("fit dgi --nodes n.csv --edges e.csv --epochs 1 --out run")
    for name in ("e", "other"):
        run(f"embed run --nodes n.csv --edges {name}.csv --out {name}-codes.csv")
    assert not pd.read_csv("e-codes.csv").equals(pd.read_csv("other-codes.csv"))
    run("embed run --nodes n.csv --edges bare.csv --out codes.csv", fails="had weights")
