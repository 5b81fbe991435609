"""What each process of tests/test_distributed.py runs."""

import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import pyro
import torch
from pyro import distributions as dist
from pyro.infer.autoguide import AutoDelta, init_to_value
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_ib as ib
from tests.cases import blobs, communities, fit, small_vib, snapshot


def comparable():
    """Fits with one fixed noise for every row. The shards differ in size and in their number of labels."""
    x, y = blobs(61)
    data, results = (x.double(), y.where(torch.arange(61) % 5 > 1, -1)), {}

    def fixed(shape, dtype, device):
        return torch.linspace(-1, 1, shape[-1], dtype=dtype).expand(shape)

    with mock.patch("torch.distributions.normal._standard_normal", fixed):
        for name, epochs in (("plain", 3), ("replayed", 100)):
            torch.manual_seed(0)
            pair = small_vib().double()
            gradients = []

            def keep(_, pair=pair, gradients=gradients):
                gradients.append(torch.cat([each.grad.ravel() for each in pair.parameters()]))

            history = fit(pair, data, beta=ib.DualAscent(1.0), epochs=epochs, batch_size=16, callback=keep)
            results[name] = [torch.stack(gradients), torch.tensor(history.to_numpy()), snapshot(pair)]
    return results


def mean_model(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def global_latent():
    """The rate of a global latent, which is divided by the rows of all ranks, and its gradients."""
    y, results = blobs(61)[0][:, 0], {}
    rows = TensorDataset(y[:60])
    parts = DistributedSampler(rows, shuffle=False) if torch.distributed.is_initialized() else None
    loader = DataLoader(rows, 10 if parts else 20, sampler=parts)
    for name, data, size in (("arrays", y, 16), ("loader", loader, None)):
        pair = ib.Pair(mean_model, AutoDelta(mean_model, init_to_value(values={"mean": torch.tensor(3.0)})))
        history = fit(pair, data, epochs=3, batch_size=size, learning_rate=0.3)
        results[name] = [torch.tensor(history.to_numpy()), snapshot(pair)]
    return results


def apart():
    pair = small_vib()
    fit(pair, blobs(seed=int(os.environ["RANK"])), epochs=1, distributed=False)
    return snapshot(pair)


def every_method():
    (x, y), results = blobs(), {}
    rows = TensorDataset(x, y)
    cases = {
        "loader": (small_vib(), DataLoader(rows, 8, sampler=DistributedSampler(rows)), None),
        "mib": (ib.MIB((1, 2, 2), hidden=(8,)), x.view(-1, 1, 2, 2), 16),
        "vdb": (ib.VDB(4, hidden=(8,)), (x, y == 0), 16),
        "vgan": (ib.VGAN(4, hidden=(8,)), x, 16),
        "gib": (ib.GIB(4, 3, latent=2), communities(val_mask=torch.arange(60) > 40), 10),
        "dgi": (ib.DGI(4, 4), communities(), 16),
    }
    for name, (pair, data, batch_size) in cases.items():
        history = ib.fit(pair, data, epochs=2, batch_size=batch_size, progress=False)
        results[name] = [torch.tensor(history.fillna(0).to_numpy()), snapshot(pair)]
    return results


def resumable(folder, killed):
    def die(row):
        if killed and row["epoch"] == 2 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        epochs.append(row["epoch"])

    pair, epochs = small_vib(max_rate=1.0), []
    fit(pair, blobs(), epochs=5, batch_size=16, checkpoint=folder, callback=die)
    return {"state": snapshot(pair), "epochs": epochs}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    out, rank = Path(sys.argv[1]), os.environ["RANK"]
    torch.manual_seed(int(rank))
    if sys.argv[2] == "killed":
        whole = resumable(out / f"whole-{rank}", False)
        torch.save(apart(), out / f"apart-{rank}.pt")
        found = {"methods": every_method(), "comparable": comparable(), "global": global_latent()}
        torch.save({"whole": whole, **found}, out / f"{rank}.pt")
    torch.save(resumable(out / "shared", sys.argv[2] == "killed"), out / f"resumed-{rank}.pt")
