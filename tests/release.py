"""What a release stores, with the answers that it must go on giving. Run under that release to record it:

python -m tests.release tests/fixtures/COMMIT
"""

import contextlib
import json
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from typer.testing import CliRunner

import pyro_ib as ib
from pyro_ib.cli.main import app
from pyro_ib.methods.vairl import LearntReward
from tests.cases import blobs, ceb, communities, fit, marked_graphs, shop, small_vib

X, Y = blobs(24)
GRAPH = communities(24, val_mask=torch.arange(24) >= 12)
IMAGES = torch.rand(12, 3, 8, 8, generator=torch.Generator().manual_seed(0))
WILD = X.where(torch.arange(24)[:, None] != 5, 40.0)
"""With a row far out, where the scaling of features is no longer linear."""
NUMBERS = communities(24, y=X[:, 0], edge_attr=GRAPH.edge_index.T.float() / 24)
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
    "vib-wild": (small_vib, (WILD, Y)),
    "vib-images": (lambda: ib.VIB((3, 8, 8), 3, **SMALL), (IMAGES, Y[:12])),
    "vib-forgetting": (lambda: small_vib(num_groups=2), (X, Y, torch.arange(24) % 2)),
    "ceb": (lambda: ib.CEB(4, 3, **SMALL), (X, Y)),
    "dib": (lambda: ib.DistributedIB(4, 3, [[0, 2]], hidden=(8,)), (X, Y)),
    "dib-regression": (lambda: ib.DistributedIB(4, hidden=(8,)), (X, X[:, 0])),
    "subgraph": (
        lambda: ib.SubgraphIB(3, 2, 2, width=4, depth=1, pooling="max", latent=2, components=2),
        (marked_graphs(12, edge_features=True),),
    ),
    "subgraph-nodes": (
        lambda: ib.SubgraphIB(3, coins="nodes", width=4, depth=2, pooling="both", latent=2, components=2),
        (marked_graphs(12),),
    ),
    "gib-regression": (lambda: ib.GIB(4, edge_features=2, latent=2, components=2), NUMBERS),
    "mib-three": (lambda: ib.MIB(4, 2, 3, **SMALL), (X, X[:, :2], X[:, 1:])),
    "vgan-paper": (lambda: ib.VGAN.paper((3, 8, 8), noise=2, width=1), (IMAGES,)),
    "own": (ceb, (X, Y)),
}
ENDS = ("O", "N", "Cl", "C(=O)O", "C(=O)[O-]", "c1ccccc1", "[Hg]C")
NODES = "--nodes nodes.csv --edges edges.csv"
RUNS = {
    "vib": ("fit vib shop.csv --target kind", "predict", "shop.csv"),
    "vib-sweep": ("sweep vib shop.csv --target price --betas 0,0.1 --seeds 1", "predict", "shop.csv"),
    "mib": ("fit mib one.csv two.csv", "embed", "two.csv --view 1"),
    "gib-bern": (f"fit gib-bern {NODES} --target label", "predict", NODES),
    "gib-cat": (f"fit gib-cat {NODES} --target label", "predict", NODES),
    "dgi": (f"fit dgi {NODES}", "embed", NODES),
    "vib-columns": ("fit vib columns.csv --target price", "predict", "columns.csv"),
    "vib-forgetting": ("fit vib longer.csv --target kind --forget gift", "predict", "shop.csv"),
    "ceb": ("fit ceb shop.csv --target kind", "predict", "shop.csv"),
    "dib": ("fit dib shop.csv --target price", "predict", "shop.csv"),
    "subgraph": ("fit subgraph molecules.csv --smiles smiles --target size", "predict", "molecules.csv"),
}


def arguments(data):
    return data if isinstance(data, tuple) else (data,)


def answers(pair, data, wanted=None):
    """Results that depend on no random stream, or on one that the seed fixes."""
    calls = ["encode", "edge_probabilities"] + ["predict"] * (not isinstance(pair, ib.MIB | ib.DGI))
    first = arguments(data)[:1]
    found = {name: answer(pair, name, *first) for name in calls if hasattr(pair, name)}
    if isinstance(pair, ib.VIB | ib.MIB) and "novelty" in (wanted or ["novelty"]):
        found["novelty"] = answer(pair, "novelty", *first)
    return found | {"beta": list(pair.beta.values())}


def answer(pair, name, *first):
    if isinstance(pair, ib.MIB) and name == "encode":
        return pair.encode(*first, view=0).tolist()
    return getattr(pair, name)(*first).tolist()


def checkpointed(name, folder, stop=None):
    """Fit for 4 epochs through a checkpoint, or be killed after ``stop``."""

    def callback(row):
        if row["epoch"] == stop:
            raise SystemExit

    build, data = PAIRS[name]
    torch.manual_seed(0)  # fit does not draw the first weights of a user's modules.
    pair = build()
    if isinstance(pair, ib.GIB) and folder is not None and Path(folder, "checkpoint.safetensors").exists():
        pair = ib.load(folder)  # The default network has grown since, and the checkpoint holds its own.
    with contextlib.suppress(SystemExit):
        return pair, fit(pair, data, epochs=4, checkpoint=folder, callback=callback)


def command(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def every_kind_of_column():
    rows = np.arange(40)
    words = np.array(["late", "parcel", "broken", "kind", "quick", "thanks", "again"])
    return shop(40).assign(
        fee=[f"${row % 9}.50" for row in rows],
        length=[f"{row % 7},25" for row in rows],
        mass=[f"{row % 11 + 2} kg" for row in rows],
        share=[f"{row % 13}%" for row in rows],
        wild=np.where(rows == 2, 9999, rows % 17 / 4),
        sent=[f"{row % 28 + 1:02}/03/2024" for row in rows],
        hour=[f"{row % 24:02}:{row % 4 * 15:02}" for row in rows],
        month=[f"2023-{row % 12 + 1:02}" for row in rows],
        shade=np.array(["Red", "RED", "blue", "NA"])[rows % 4],
        remark=[" ".join(words[[row % 7, row % 5, row % 3, row // 7]]) for row in rows],
    )


def write_inputs():
    shop(40).to_csv("shop.csv", index=False)
    shop(120).to_csv("longer.csv", index=False)
    every_kind_of_column().to_csv("columns.csv", index=False, sep=";")
    smiles = [f"{'C' * length}{end}" for length in range(1, 7) for end in ENDS]
    pd.DataFrame({"smiles": smiles, "size": [len(each) / 3 for each in smiles]}).to_csv(
        "molecules.csv", index=False
    )
    table = pd.DataFrame(X.numpy().round(3), columns=list("abcd"))
    table.to_csv("one.csv", index=False)
    (table[["a", "b"]] * 2).to_csv("two.csv", index=False)
    table.assign(label=np.array(list("xyz"))[Y]).to_csv("nodes.csv", index_label="name")
    pd.DataFrame(GRAPH.edge_index.T.numpy(), columns=["source", "target"]).to_csv("edges.csv", index=False)


def record(folder):
    promises = {"answers": {}, "history": {}}
    for name, (_, data) in PAIRS.items():
        pair, history = checkpointed(name, None)
        ib.save(pair, folder / "models" / name)
        checkpointed(name, folder / "checkpoints" / name, stop=2)
        promises["answers"][name] = answers(pair, data)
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
