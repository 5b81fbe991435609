"""What each process of tests/test_distributed.py runs."""

import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyro_ib as ib
from tests.helpers import blobs, communities, fit, small_vib, snapshot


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
        torch.save(
            {"whole": whole, "methods": every_method(), "comparable": comparable()}, out / f"{rank}.pt"
        )
    torch.save(resumable(out / "shared", sys.argv[2] == "killed"), out / f"resumed-{rank}.pt")
