import pyro
import pytest
import torch
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import DeepGraphInfomax, GCNConv, SGConv, global_max_pool

import pyro_ib as ib
from pyro_ib.core.sites import traced
from tests.cases import assert_same_state, communities, fit, one_line_error, snapshot


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv, self.activation = GCNConv(4, 6, **options), nn.PReLU()

    def forward(self, x, edge_index):
        return self.activation(self.conv(x, edge_index))


def shuffled(x, edge_index):
    return x[torch.randperm(len(x))], edge_index


@pytest.mark.parametrize("directed", [False, True])
def test_the_loss_and_its_gradient_equal_pygs_with_shared_weights(directed):
    data, pair = communities(), ib.DGI(4, 6)
    data.edge_index = data.edge_index[:, ::2] if directed else data.edge_index
    peer = DeepGraphInfomax(6, Encoder(), lambda z, *_: z.mean(0).sigmoid(), shuffled)
    ours = pair.guide.encoder.linear.weight
    with torch.no_grad():
        peer.encoder.conv.lin.weight.copy_(ours.T)
        peer.weight.copy_(pair.model.discriminator.weight)
    pyro.set_rng_seed(1)
    loss = ib.BetaELBO(max_plate_nesting=1).differentiable_loss(pair.model, pair.guide, data)
    pyro.set_rng_seed(1)
    expected = peer.loss(*peer(data.x, data.edge_index))
    (loss + expected).backward()
    torch.testing.assert_close((loss, ours.grad), (expected, peer.encoder.conv.lin.weight.grad.T))


def test_a_confident_mistake_still_has_a_gradient():
    pair = ib.DGI(4, 6)
    nn.init.constant_(pair.model.discriminator.bias, 60)
    ib.BetaELBO().loss_and_grads(pair.model, pair.guide, communities())
    assert pair.model.discriminator.bias.grad == pytest.approx(1)


def test_each_graph_of_a_batch_has_its_own_summary():
    pair, graphs = ib.DGI(4, 6), [communities(30), communities(21, 1, x=torch.randn(21, 4) - 3)]

    def logits(data):
        return traced(pair.model, pair.guide, data)[0]["joint"]["fn"].logits

    torch.testing.assert_close(logits(Batch.from_data_list(graphs)), torch.cat([logits(g) for g in graphs]))


def test_it_learns_from_a_loader_and_encodes_a_new_graph():
    pair, new = ib.DGI(4, 16), communities(90, 9)
    history = fit(
        pair, DataLoader([communities(30, seed) for seed in range(4)], 2), epochs=60, learning_rate=0.02
    )
    assert history["distortion"].iloc[-10:].mean() < 1.2
    codes = pair.encode(new)
    assert ib.linear_probe(codes[:45], new.y[:45], codes[45:], new.y[45:], 1).mean() > 0.95


def test_the_default_run_ends_20_epochs_after_its_lowest_loss_and_reads_no_label():
    history = fit(ib.DGI(4, 16), communities(y=torch.full((60,), torch.nan)), learning_rate=0.05)
    assert history.attrs["kept_epoch"] == history["loss"].idxmin() + 1 == len(history) - 20
    assert (
        len(fit(ib.DGI(4, 16), communities(), epochs=len(history) + 5, learning_rate=0.05))
        == len(history) + 5
    )


def test_counts_are_taken_as_shares_of_their_row():
    pair, words = ib.DGI(40, 6), (torch.rand(60, 40) < 0.1).float()
    fit(pair, communities(x=words), epochs=2)
    longer = words * torch.randint(1, 5, (60, 1))
    torch.testing.assert_close(pair.encode(communities(x=longer)), pair.encode(communities(x=words)))


@pytest.mark.parametrize("own_encoder", [False, True])
def test_every_part_can_be_the_users_and_none_is_reset(own_encoder):
    parts = {
        "corruption": lambda x, edges: (x, torch.randint_like(edges, len(x))),
        "readout": global_max_pool,
        "discriminator": nn.Bilinear(6, 6, 1),
        **({"encoder": Encoder(cached=True)} if own_encoder else {}),
    }
    modules = nn.ModuleList(part for part in parts.values() if isinstance(part, nn.Module))
    before, pair = snapshot(modules), ib.DGI(4, 6, gaussian=True, **parts)
    fit(pair, communities(), epochs=2, learning_rate=1e-30, particles=2)
    torch.testing.assert_close(dict(modules.state_dict()), before)
    fit(pair, communities(), epochs=2)
    assert not any(torch.equal(value, before[name]) for name, value in modules.named_parameters())


def test_gaussian_patches_have_a_rate_that_beta_lowers():
    data, rates = communities(), []
    for beta in (0, 0.01):
        pair = ib.DGI(4, 8, gaussian=True)
        fit(pair, data, beta=beta, epochs=80, learning_rate=0.03)
        rates.append(pair.bounds(data).rate.value)
    posterior, exported = pair.posterior(data), ib.to_arviz(pair, data, draws=3)
    exact = (
        ((posterior.mean**2 + posterior.variance - 1 - posterior.variance.log()) / 2).sum(-1).mean().item()
    )
    assert exported["constant_data"]["rate"].values.mean() == pytest.approx(exact, rel=1e-4)
    assert rates[1] == pytest.approx(exact, rel=1e-4)
    assert rates[1] < rates[0] / 2


def test_one_node_has_no_negative():
    pair = ib.DGI(4, 6)
    before = snapshot(pair)
    with one_line_error("at least 2 nodes"):
        fit(pair, Data(x=torch.ones(1, 4), edge_index=torch.zeros(2, 0, dtype=torch.long)))
    assert_same_state(pair, before)


def test_smoothing_adds_the_patches_averaged_over_further_hops():
    pair, data, average = ib.DGI(4, 6), communities(), SGConv(6, 6, K=3)
    average.lin, patches = nn.Identity(), pair.encode(data)
    torch.testing.assert_close(pair.encode(data, smooth=3), patches + average(patches, data.edge_index))


def test_at_the_default_beta_gaussian_patches_are_as_useful_as_points():
    y = torch.arange(300) % 3
    data, scores = communities(300, x=torch.randn(3, 128)[y] + 7 * torch.randn(300, 128)), []
    for gaussian in (False, True):
        pair = ib.DGI(128, 32, gaussian=gaussian)
        assert fit(pair, data, epochs=100, learning_rate=0.003)["distortion"].iloc[-1] < 0.5
        codes = pair.encode(data)
        scores.append(ib.linear_probe(codes[::2], y[::2], codes[1::2], y[1::2], 3).mean())
    assert scores[1] > scores[0] - 0.02


@pytest.mark.covers("DGI.bounds:y", "DGI.bounds:entropy")
def test_bounds_has_no_target():
    pair = ib.DGI(4, 6, gaussian=True)
    with one_line_error("DGI has no target"):
        pair.bounds(communities(), 16)
    with pytest.warns(UserWarning, match="entropy has no effect"):
        pair.bounds(communities(), entropy=1.0)


@pytest.mark.parametrize("fault", ["outliers", "offset", "year beside words"])
def test_odd_cells_and_columns_do_not_hide_the_communities(fault):
    data = communities(300)
    if fault == "outliers":
        data.x[torch.randperm(300)[:30].view(3, 10), torch.arange(3)[:, None]] = -9999
    elif fault == "offset":
        data.x = data.x.double() + 1e10
    else:
        topics = torch.arange(90) % 3 == data.y[:, None]
        data.x = torch.cat([torch.rand(300, 90) < 0.2 * topics, 1000 + 1000 * torch.rand(300, 1)], 1)
    pair = ib.DGI(data.num_features, 16)
    fit(pair, data, epochs=40, learning_rate=0.02)
    codes = pair.encode(data)
    assert ib.linear_probe(codes[::2], data.y[::2], codes[1::2], data.y[1::2], 10).mean() > 0.85
