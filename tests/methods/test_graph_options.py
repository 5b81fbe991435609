"""Every option of the graph methods changes a result, so that ignoring one fails a test."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch_geometric.nn import GCNConv

import pyro_ib as ib
from tests.cases import communities, fit
from tests.public import inherited, marked_as_covered, signatures
from tests.test_options import ON_GRAPHS, plain

GRAPH = communities(30, val_mask=torch.arange(30) >= 15)
FLAGS = torch.stack([GRAPH.y > 0, GRAPH.y > 1, GRAPH.y < 1], 1).float()
SHARED = {
    "depth": 3,
    "heads": 3,
    "latent": 3,
    "temperature": 0.5,
    "components": 3,
    "aib_layers": [1],
    "xib_layers": [2],
    "dropout": 0.1,
    "hub_degree": (2, {"hops": 2}),
    "draws": (2, {"neighbors": "categorical"}),
    "alpha": (0.3, {"neighbors": "bernoulli"}),
}
BUILT = {
    "GIB": SHARED
    | {
        "num_classes": 4,
        "neighbors": "categorical",
        "edge_features": 1,
        "multilabel": True,
        "outputs": (3, {"num_classes": None}),
        "max_rate": 1.0,
        "hops": 2,
        "steps": 2,
        "similar": 1,
        "gate_hidden": 2,
    },
    "GIB.paper": SHARED | {"neighbors": "bernoulli", "hops": 1, "hard": True},
    "DGI": {
        "latent": 3,
        "preset": "large_graph",
        "edge_features": 1,
        "dropout": 0.5,
        "gaussian": True,
        "prior": (ib.MixturePrior(4, 2), {"gaussian": True}),
        "encoder": GCNConv(4, 4),
        "corruption": lambda x, edges: (x.flip(0), edges),
        "readout": lambda patches, _: patches.amax(0, True),
        "discriminator": lambda patches, summaries: (patches * summaries).sum(-1),
    },
}
CUT = {"batch_size": 2}
OF_GIB = {
    "predict": {"draws": 2, "batch_size": 2, "fanout": ((1,), CUT), "seed": (1, {"draws": 2})},
    "encode": {"batch_size": 2, "fanout": ((1,), CUT)},
    "edge_probabilities": {"layer": 1},
    "doubted_edges": {"count": 2},
    "neighborhood": {"layer": (1, {"node": 0})},
    "bounds": {
        "y": GRAPH.val_mask,
        "nodes": GRAPH.val_mask,
        "draws": 2,
        "entropy": (3.0, {"y": GRAPH.val_mask}),
        "seed": 1,
    },
    "as_module": {"draws": 2, "seed": (1, {"draws": 2})},
}
OF_DGI = {
    "encode": {
        "smooth": 1,
        "restart": (0.2, {"smooth": 1}),
        "whiten": True,
        "batch_size": (2, {"fanout": (1,)}),
        "fanout": ((1,), CUT),
    },
    "bounds": {"draws": 2, "seed": 1},
}


class Deep(GCNConv):
    def forward(self, x, edge_index):
        return super().forward(super().forward(x, edge_index), edge_index)


def trained(name, **options):
    data = copy.copy(GRAPH).update({"edge_attr": GRAPH.edge_index[0] / 30})
    if name == "DGI":
        return fit(ib.DGI(4, **{"latent": 4, **options}), data, epochs=2)
    pair = (ib.GIB if name == "GIB" else ib.GIB.paper)(4, **{"num_classes": 3, **options})
    data.y = FLAGS if options.get("multilabel") or options.get("outputs") else data.y
    return fit(pair, data, epochs=4)


def called(name, method, **options):
    pair = {
        "GIB": lambda: ib.GIB(4, 3, similar=0),
        "GIB.paper()": lambda: ib.GIB.paper(4, 3, hops=1, depth=4, components=2),
        "DGI": lambda: ib.DGI(4, gaussian=True, encoder=Deep(4, 4), prior=ib.MixturePrior(4, 2)),
    }[name]()
    fit(pair, GRAPH, epochs=2)
    if method == "as_module":
        return pair.as_module(**options)(GRAPH.x, GRAPH.edge_index).detach()
    found = getattr(pair, method)(GRAPH, **options)
    return found.round(decimals=4) if torch.is_tensor(found) else found


CASES = {
    f"{name}:{option}": (partial(trained, name), option, value)
    for name, options in BUILT.items()
    for option, value in options.items()
} | {
    f"{name}.{method}:{option}": (partial(called, name, method), option, value)
    for name, methods in (("GIB", OF_GIB), ("GIB.paper()", OF_GIB), ("DGI", OF_DGI))
    for method, options in methods.items()
    for option, value in options.items()
}


@pytest.mark.parametrize("case", CASES)
def test_an_option_changes_the_result(case):
    run, option, value = CASES[case]
    value, others = value if isinstance(value, tuple) else (value, {})
    results = []
    for options in (others, others, {**others, option: value}):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            results.append(plain(run(**copy.deepcopy(options))))
    assert results[0] == results[1] != results[2]


def test_every_public_option_has_a_case():
    public = {
        f"{name}:{option}"
        for name, parameters in signatures().items()
        for option, _, default in parameters
        if default is not None and name.startswith(ON_GRAPHS)
    }
    own = {each for each in public if not inherited(each.partition(":")[0])}
    assert own <= set(CASES) | marked_as_covered()
    assert set(CASES) <= public
