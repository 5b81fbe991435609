"""What a release promises, as plain data. Run under that release to record it:

python -m tests.release tests/fixtures/COMMIT
"""

import contextlib
import inspect
import json
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
import typer
from typer.testing import CliRunner

import pyro_ib as ib
from pyro_ib.cli.main import app
from pyro_ib.methods.vairl import LearntReward
from tests.cases import blobs, communities, fit, shop, small_vib

X, Y = blobs(24)
GRAPH = communities(24, val_mask=torch.arange(24) >= 12)
SMALL = {"latent": 2, "hidden": (8,)}
PAIRS = {
    "vib": (lambda: small_vib(prior=ib.MixturePrior(2, 3)), (X, Y)),
    "vib-regression": (lambda: small_vib(None, max_rate=2.0, dropout=0.1), (X, X[:, 0])),
    "vib-outputs": (lambda: small_vib(None, outputs=2), (X, X[:, :2])),
    "vib-multilabel": (lambda: small_vib(multilabel=True), (X, X[:, :3] > 1)),
    "gib-bern": (lambda: ib.GIB(4, 3, latent=2, components=2), GRAPH),
    "gib-cat": (lambda: ib.GIB(4, 3, "categorical", latent=2, heads=2, hops=2, depth=3), GRAPH),
    "gib-paper": (lambda: ib.GIB.paper(4, 3, heads=2, latent=2, components=3), GRAPH),
    "mib": (lambda: ib.MIB(4, 2, **SMALL), (X, X[:, :2])),
    "mib-table": (lambda: ib.MIB(4, critic="infonce", **SMALL), (X,)),
    "dgi": (lambda: ib.DGI(4, 3), GRAPH),
    "dgi-gaussian": (lambda: ib.DGI(4, 3, gaussian=True), GRAPH),
    "vdb": (lambda: ib.VDB(4, **SMALL), (X, Y == 0)),
    "vgan": (lambda: ib.VGAN(4, **SMALL), (X,)),
    "reward": (lambda: LearntReward(1, **SMALL), (X[:, :3], Y == 0)),
    "discrete": (lambda: ib.DiscreteIB([[9, 1], [1, 9], [4, 5]], 2), ()),
}
NODES = "--nodes nodes.csv --edges edges.csv"
RUNS = {
    "vib": ("fit vib shop.csv --target kind", "predict", "shop.csv"),
    "vib-sweep": ("sweep vib shop.csv --target price --betas 0,0.1 --seeds 1", "predict", "shop.csv"),
    "mib": ("fit mib one.csv two.csv", "embed", "two.csv --view 1"),
    "gib-bern": (f"fit gib-bern {NODES} --target label", "predict", NODES),
    "gib-cat": (f"fit gib-cat {NODES} --target label", "predict", NODES),
    "dgi": (f"fit dgi {NODES}", "embed", NODES),
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]]
        for p in parameters
    ]


def signatures():
    """Every public callable, and the public methods that the library gives each class."""
    names = {name: getattr(ib, name) for name in ib.__all__}
    names |= {f"{m}.{n}": getattr(getattr(ib, m), n) for m in ("plots", "imitation") for n in public(m)}
    found = {name: signature(value) for name, value in names.items() if callable(value)}
    for name, kind in {**names, "GIB.paper()": type(ib.GIB.paper(1, 2))}.items():
        for method, value in inspect.getmembers(kind, inspect.isfunction) if inspect.isclass(kind) else ():
            if not method.startswith("_") and value.__module__.startswith("pyro_ib"):
                found[f"{name}.{method}"] = signature(value)
    return found


def inherited(name):
    """Whether a class's method is the very function of ``Pair`` or ``VIB``, whose cases then cover it."""
    owner, _, method = name.rpartition(".")
    kind = type(ib.GIB.paper(1, 2)) if owner == "GIB.paper()" else getattr(ib, owner, None)
    bases = [base for base in (ib.Pair, ib.VIB) if inspect.isclass(kind) and base is not kind]
    return any(getattr(base, method, None) is getattr(kind, method) for base in bases)


def public(module):
    return getattr(ib, module).__all__


def flags(command=None, path="pyro-ib"):
    command = command or typer.main.get_command(app)
    found = [f"{path} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts)]
    for name, child in getattr(command, "commands", {}).items():
        found += flags(child, f"{path} {name}")
    return found


def arguments(data):
    return data if isinstance(data, tuple) else (data,)


def names(pair, data):
    """The names of the weights, of the sites, and of all that goes to ArviZ."""
    guide = pyro.poutine.trace(pair.guide).get_trace(*arguments(data))
    model = pyro.poutine.trace(pyro.poutine.replay(pair.model, guide)).get_trace(*arguments(data))
    found = [f"state {name} {list(value.shape)}" for name, value in pair.state_dict().items()]
    found += [f"site {name}" for name, site in model.nodes.items() if site["type"] == "sample"]
    stochastic = getattr(pair.model, "stochastic", True)
    for kind, pairs in [("one", pair), *[("chains", [pair, pair])] * stochastic]:
        draws = ib.to_arviz(pairs, data, 2)
        for group in draws.children if hasattr(draws, "children") else draws.groups():
            variables = draws[group].data_vars.items()
            found += [f"{kind} {group} {name} {dict(each.sizes)}" for name, each in variables]
    return found


def answers(pair, data):
    """Results that depend on no random stream, or on one that the seed fixes."""
    calls = ("predict", "encode", "edge_probabilities")
    first = arguments(data)[:1]
    found = {name: getattr(pair, name)(*first).tolist() for name in calls if has(pair, name)}
    return found | {"beta": list(pair.beta.values())}


def has(pair, name):
    return hasattr(pair, name) and not (name == "predict" and isinstance(pair, ib.MIB | ib.DGI))


def checkpointed(name, folder, stop=None):
    """Fit for 4 epochs through a checkpoint, or be killed after ``stop``."""

    def callback(row):
        if row["epoch"] == stop:
            raise SystemExit

    build, data = PAIRS[name]
    pair = build()
    with contextlib.suppress(SystemExit):
        return pair, fit(pair, data, epochs=4, checkpoint=folder, callback=callback)


def command(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def write_inputs():
    shop(40).to_csv("shop.csv", index=False)
    table = pd.DataFrame(X.numpy().round(3), columns=list("abcd"))
    table.to_csv("one.csv", index=False)
    (table[["a", "b"]] * 2).to_csv("two.csv", index=False)
    table.assign(label=np.array(list("xyz"))[Y]).to_csv("nodes.csv", index_label="name")
    pd.DataFrame(GRAPH.edge_index.T.numpy(), columns=["source", "target"]).to_csv("edges.csv", index=False)


def record(folder):
    promises = {"signatures": signatures(), "flags": flags(), "names": {}, "answers": {}, "history": {}}
    for name, (_, data) in PAIRS.items():
        pair, history = checkpointed(name, None)
        ib.save(pair, folder / "models" / name)
        checkpointed(name, folder / "checkpoints" / name, stop=2)
        promises["names"][name], promises["answers"][name] = names(pair, data), answers(pair, data)
        promises["history"][name] = list(history)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in promises.items())
    (folder / "promises.json").write_text("{" + ",\n".join(lines) + "}\n")
    (folder / "runs").mkdir()
    with contextlib.chdir(folder / "runs"):
        write_inputs()
        for name, (fitting, use, given) in RUNS.items():
            command(f"{fitting} --epochs 3 --out {name}")
            command(f"{use} {name} {given} --out {name}/answers.csv")
            pd.read_csv(f"{name}/answers.csv").iloc[:6, :8].to_csv(f"{name}/answers.csv", index=False)
            for unread in ("report.html", "posterior.nc"):
                Path(name, unread).unlink()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    record(Path(sys.argv[1]))
