"""Runs every public call of every method on the stand-in device, and prints those that fail."""

import sys
import tempfile
import traceback
import warnings
from unittest import mock

import matplotlib
import pyro
import torch
from matplotlib import pyplot as plt
from pyro import distributions as dist
from pyro.infer import SVI
from torch import nn
from torch_geometric.data import Batch

import pyro_ib as ib
from pyro_ib.inference import replay
from pyro_ib.utils import precision
from pyro_ib.utils.inputs import moved
from tests import stand_in
from tests.cases import CASES, Case, as_data, blobs, fit, graph
from tests.test_options import JOINT

DEVICE = stand_in.DEVICE


class OwnProgram(ib.Program):
    """A user's guide, or its model."""

    def __init__(self, observes):
        super().__init__()
        self.net, self.observes = nn.Linear(*((2, 3) if observes else (4, 2))), observes

    def forward(self, x, y=None):
        x, y = moved((x, y), self.net.weight.device)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(2) if self.observes else self.net(x), 1).to_event(1))
            if self.observes:
                pyro.sample("y", dist.Categorical(logits=self.net(z)), obs=y)


LEFT_OUT = ("vib-two-outputs", "gib-paper-bern", "vdb-conv")
"""They run no code that their neighbours in the list do not."""
PAIRS = {name: case for name, case in CASES.items() if name not in LEFT_OUT} | {
    "own": Case(lambda: ib.Pair(OwnProgram(True), OwnProgram(False)), blobs),
    "own-encoder": Case(lambda: ib.VIB(4, 3, encoder=nn.Linear(4, 5).to(DEVICE)), blobs),
    "vgan": Case(lambda: ib.VGAN(4, hidden=(8,)), lambda: blobs()[:1]),
    "vgan-paper": Case(
        lambda: ib.VGAN.paper((1, 8, 8), noise=2, width=2), lambda: (torch.rand(60, 1, 8, 8),)
    ),
    "dgi-tuned": Case(lambda: ib.DGI(4, 6, preset="tuned"), graph),
    "dgi-large": Case(lambda: ib.DGI(4, 6, preset="large_graph", gaussian=True), graph),
    "dgi-many": Case(
        lambda: ib.DGI(4, 6, preset="many_graphs", gaussian=True),
        lambda: (Batch.from_data_list(2 * [*graph()]),),
    ),
    "discrete": Case(lambda: ib.DiscreteIB(JOINT), tuple),
}


def calls(name, pair, inputs):
    """Yield each call that the pair has, by name. The data stays on the CPU unless a name says otherwise."""
    data, first, rows = (
        as_data(inputs) if inputs else None,
        inputs[:1],
        name.startswith(("vib", "ceb", "own", "dis")),
    )
    rows, on_graph = rows and bool(inputs), name.startswith(("gib", "dgi"))
    coded = bool(inputs) and name != "dgi"
    if rows or name in ("mib", "subgraph"):
        yield "sweep", lambda: ib.sweep(pair, data, [0.1], seeds=1, epochs=1, device=DEVICE, progress=False)
    if name == "own-encoder":
        yield (
            "SVI as built",
            lambda: SVI(pair.model, pair.guide, pyro.optim.Adam({}), ib.BetaELBO()).step(
                *moved(inputs, DEVICE)
            ),
        )
    extra = {"validation": 0.3} if rows or name in ("mib", "subgraph") else {}
    yield "fit", lambda: fit(pair, data, epochs=2, device=DEVICE, **extra)
    yield "fit, data on the device", lambda: fit(pair, moved(data, DEVICE), epochs=1)
    if inputs and not on_graph:
        yield "no wait within an epoch", lambda: waits_grow_with_epochs_alone(pair, data)
    if name in ("vib", "own"):
        yield "fit, replayed", lambda: waits_grow_with_epochs_alone(pair, data, replayed=True)
    if name in ("vib", "gib-bern", "subgraph"):
        yield "fit, weighted", lambda: fit(pair, data, epochs=1, class_weight="balanced")
    if name in ("gib-bern", "dgi", "dgi-large"):
        yield "fit, minibatches", lambda: fit(pair, data, epochs=1, batch_size=20)
    if not name.startswith("vgan"):
        yield "SVI", lambda: SVI(pair.model, pair.guide, pyro.optim.Adam({}), ib.BetaELBO(0.1)).step(*inputs)
    if name.startswith("vgan"):
        yield "sample", lambda: pair.sample(3)
    for call in (
        "predict",
        "encode",
        "posterior",
        "edge_probabilities",
        "node_probabilities",
        "doubted_edges",
        "feature_information",
    ):
        if hasattr(pair, call) and (pair.predicts or call != "predict") and (inputs or call != "posterior"):
            yield call, lambda call=call: getattr(pair, call)(*first)
    if name.startswith("dgi"):
        yield "encode, smoothed", lambda: pair.encode(*first, 2, restart=0.2, whiten=True)
    if coded:
        yield "rates", lambda: pair.rates(inputs if name.startswith("mib") else inputs[0], 2)
        yield "bounds", lambda: pair.bounds(*([inputs] if name.startswith("mib") else inputs[:2]))
        yield "plot_codes", lambda: ib.plots.plot_codes(pair, data)
    if inputs and not on_graph:
        yield "novelty", lambda: pair.novelty(inputs[0])
    if name in ("gib-bern", "gib-cat"):
        yield "link_probabilities", lambda: pair.link_probabilities(data, [[0], [5]])
        yield "as_module", lambda: pair.as_module()(data.x.to(DEVICE), data.edge_index.to(DEVICE))
        yield "plot_neighborhood", lambda: ib.plots.plot_neighborhood(pair, data, 0)
    if name == "subgraph":
        yield "plot_subgraph", lambda: ib.plots.plot_subgraph(pair, data[0])
        yield (
            "as_explainer",
            lambda: pair.as_explainer()(data[0].x, data[0].edge_index, edge_attr=data[0].edge_attr),
        )
    if name == "distributed":
        yield "plot_told_apart", lambda: ib.plots.plot_told_apart(pair, inputs[0], 0)
    if name == "vib":
        yield "bayesian_head", lambda: ib.bayesian_head(pair, (data[0] + 0.1, data[1]), 2, chains=1, warmup=1)
        yield "plot_reliability", lambda: ib.plots.plot_reliability(pair, data)
        yield "log_predictive_density", lambda: ib.log_predictive_density(pair, data, draws=2)
        yield "plane", lambda: ib.InformationPlane(pair, [pair.guide.encoder], data).record(0)
        yield (
            "estimator",
            lambda: (
                ib.VIBClassifier(epochs=1, device=str(DEVICE))
                .fit(*(each.numpy() for each in data))
                .predict(data[0].numpy())
            ),
        )
        for estimator in (ib.binned_information, ib.kernel_information, ib.decoder_information):
            yield estimator.__name__, lambda estimator=estimator: estimator(*moved(data, DEVICE))
    yield "to_arviz", lambda: ib.to_arviz(pair, data, 2)
    yield (
        "diagnose, from two devices",
        lambda: ib.diagnose(pair, (inputs[0].to(DEVICE), *inputs[1:]) if rows else data),
    )
    if not name.startswith("own"):
        yield "save and load", lambda: reloaded(pair).encode(*first)


def waits_grow_with_epochs_alone(pair, data, replayed=False):
    """An epoch of two batches reads as much back from the device as an epoch of one."""
    counts = []
    for batch_size in (60, 30 if len(pair.checked(data)[0]) == 60 else 6):
        seen = []
        with mock.patch.object(replay, "Recording", side_effect=replay.Recording) as recordings:
            fit(
                pair,
                data,
                epochs=4 if replayed else 2,
                batch_size=batch_size,
                replay=replayed,
                callback=lambda _, seen=seen: seen.append(len(stand_in.waits)),
            )
        assert recordings.call_count == replayed
        counts.append(seen[-1] - seen[-2])
    assert counts[0] == counts[1] > 0, counts


def reloaded(pair):
    with tempfile.TemporaryDirectory() as folder:
        ib.save(pair, folder)
        return ib.load(folder, DEVICE)


def main(mode, *names):
    """``mode`` is "moved", or "default" for ``torch.set_default_device``, or "narrow" for no float64."""
    matplotlib.use("Agg")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if mode == "narrow":
        stand_in.LACKS.add(torch.float64)
        precision.WITHOUT_FLOAT64.add(DEVICE.type)
    done = 0
    for name in names or PAIRS:
        torch.set_default_device(None)
        inputs = PAIRS[name].inputs()
        if mode == "default":
            torch.set_default_device(DEVICE)
        for title, call in calls(name, PAIRS[name].build(), inputs):
            try:
                call()
                done += 1
            except Exception:
                print(f"FAILED {name}, {title}: {traceback.format_exc(-8)}")
        plt.close("all")
    print(f"{done} calls ran")


if __name__ == "__main__":
    main(*sys.argv[1:])
