import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.nn import SAGEConv

import pyro_ib as ib
from pyro_ib.graphs.sampling import Rows
from pyro_ib.methods.graph_pair import AtMeans
from pyro_ib.nn.sparse import Pattern
from tests.cases import blobs, communities, fit, one_line_error, small_vib

EVERYONE = [None] * 8
GIBS = {
    "bernoulli": lambda: ib.GIB(4, 3, latent=2),
    "categorical": lambda: ib.GIB(4, 3, "categorical", latent=2, heads=2),
    "paper": lambda: ib.GIB.paper(4, 3, heads=2, components=3),
    "paper-bernoulli": lambda: ib.GIB.paper(4, 3, "bernoulli", heads=2, components=3),
}


def sparse_graph():
    return communities(x=blobs()[0] * (torch.rand(60, 4) < 0.2))


def test_a_sample_of_entries_has_no_repeats_and_favours_none():
    row = torch.repeat_interleave(torch.tensor([7, 0, 2, 5]))
    rows = Rows(Pattern.of_sorted(row, torch.arange(14), 4, 14))
    draws = torch.stack([rows.entries(torch.arange(4), 3)[1].bincount(minlength=14) for _ in range(2000)])
    assert draws.max() == 1
    torch.testing.assert_close(
        draws.float().mean(0), torch.tensor([3 / 7, 0, 1, 3 / 5])[row], atol=0.04, rtol=0
    )


@pytest.mark.parametrize("graph", [communities, sparse_graph])
@pytest.mark.parametrize("build", GIBS.values(), ids=GIBS)
def test_with_every_neighbour_batches_predict_what_the_whole_graph_does(build, graph):
    pair, data = build(), graph()
    for method in (pair.predict, pair.encode):
        torch.testing.assert_close(method(data, batch_size=7, fanout=EVERYONE), method(data))


@pytest.mark.parametrize("name", GIBS)
def test_a_batchs_rates_are_per_node(name):
    pair, data = GIBS[name]().eval(), communities()
    sampler, elbo = pair.sampler(data, EVERYONE), ib.BetaELBO()
    with AtMeans():
        whole = elbo.terms(pair.model, pair.guide, data)
        parts = [
            elbo.terms(pair.model, pair.guide, sampler.around(torch.arange(30), nodes))
            for nodes in torch.arange(60).split(20)
        ]
    for rate, value in whole.rates.items():
        # The authors average Bernoulli KLs over edges, of which batches have unequal numbers.
        assert sum(part.rates[rate].item() for part in parts) / 3 == pytest.approx(
            value.item(), rel=0.05 if name == "paper-bernoulli" else 1e-4
        )
    torch.testing.assert_close(parts[0].distortion, whole.distortion)


def test_a_seeds_neighbour_rate_is_exact_whatever_the_fanout():
    pair, data, elbo = GIBS["categorical"](), communities(), ib.BetaELBO()
    batches = [
        pair.sampler(data, fanout).around(torch.arange(2), torch.arange(3)) for fanout in ((1,), EVERYONE)
    ]
    assert batches[0].nodes < batches[1].nodes
    torch.testing.assert_close(*(elbo.terms(pair.model, pair.guide, batch).rates["aib"] for batch in batches))


def test_gib_learns_from_minibatches_and_never_reads_other_labels():
    data = communities(300, val_mask=(torch.arange(300) >= 150) & (torch.arange(300) < 200))
    truth, pair = data.y.clone(), GIBS["bernoulli"]()
    data.y[200:] = 99
    history = fit(pair, data, batch_size=50, epochs=25, fanout=(2,))
    assert history["val_error"].min() < 0.1
    assert (pair.predict(data, batch_size=64).argmax(-1) == truth)[200:].float().mean() > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gaussian": True},
        {"encoder": SAGEConv(4, 8, root_weight=False, normalize=True)},
        {"corruption": lambda x, e: (x.flip(0), e.flip(1))},
    ],
)
def test_dgi_learns_from_minibatches_and_encodes_exactly(options):
    pair, data = ib.DGI(4, 8, **options), Batch.from_data_list([communities(), communities(90, 1)])
    history = fit(pair, data, batch_size=50, epochs=30, learning_rate=0.03)
    assert history["distortion"].iloc[-5:].mean() < 1.25
    torch.testing.assert_close(pair.encode(data, batch_size=16), pair.encode(data))


def test_options_that_do_not_apply_are_named():
    with one_line_error("fanout applies"):
        fit(small_vib(), blobs(), fanout=(3,))
    with one_line_error("each fanout must be"):
        fit(GIBS["paper"](), communities(), batch_size=8, fanout=(0,))
