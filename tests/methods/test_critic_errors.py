"""The standard errors of MIB, DGI and the discriminators count what is independent."""

import pytest
import torch
from torch_geometric.data import Batch

import pyro_ib as ib
from tests.cases import communities, fit

pytestmark = pytest.mark.filterwarnings("ignore:the critic is at chance")
SMALL = {"latent": 2, "hidden": (8,)}
GROUPS = torch.arange(500) // 25


def problem(kind):
    """Twenty runs of 25 nearly equal rows."""
    x = torch.randn(20, 4)[GROUPS] + 0.01 * torch.randn(500, 4)
    if kind is ib.MIB:
        return ib.MIB(4, 4, **SMALL), (x, x.flip(1))
    return kind(4, **SMALL), (x, GROUPS % 2)


@pytest.mark.covers(
    "MIB.bounds:groups",
    "MIB.bounds:ordered",
    "VDB.bounds:groups",
    "VDB.bounds:ordered",
    "VGAN.bounds:groups",
    "VGAN.bounds:ordered",
)
@pytest.mark.parametrize("kind", [ib.MIB, ib.VDB, ib.VGAN])
def test_errors_count_groups_or_blocks(kind):
    pair, data = problem(kind)
    by_row, by_group, by_block = (
        pair.bounds(*data, draws=2, **options).rate
        for options in ({"ordered": False}, {"groups": GROUPS}, {"ordered": True})
    )
    assert by_group.value == by_row.value
    assert by_group.standard_error == pytest.approx(5 * by_row.standard_error, rel=0.05)
    assert by_block.standard_error > 2 * by_row.standard_error


@pytest.mark.parametrize("kind", [ib.MIB, ib.VDB])
def test_figures_on_the_training_rows_say_so(kind):
    pair, data = problem(kind)
    fit(pair, data, epochs=1)
    assert pair.bounds(*data, draws=1).relevance.kind == "in-sample"
    assert pair.bounds(*problem(kind)[1], draws=1).relevance.kind == "lower bound"


@pytest.mark.covers("DGI.bounds:groups", "DGI.bounds:ordered")
def test_dgi_counts_the_graphs_of_a_batch():
    pair = ib.DGI(4, 6, gaussian=True)
    graphs = [communities(30, x=size * torch.ones(30, 4)) for size in range(5)]
    means = torch.tensor([pair.bounds(each).rate.value for each in graphs])
    batch = Batch.from_data_list(graphs)
    assert pair.bounds(batch).rate.standard_error == pytest.approx(means.std().item() / 5**0.5, rel=1e-3)
    assert pair.bounds(batch, groups=range(150)).rate.standard_error < means.std() / 10
    with pytest.warns(UserWarning, match="ordered has no effect"):
        pair.bounds(batch, ordered=True)
