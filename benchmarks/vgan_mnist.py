"""Convolutional GANs on MNIST, judged in the features of a digit classifier that is trained here.

That Fréchet distance is not FID, which uses Inception's features, and cannot be compared with one.
"""

import time
from argparse import Namespace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import pyro_ib as ib
from benchmarks.common import by_case, options, variants
from benchmarks.vib_mnist import read_mnist

SHAPE, PENALTY, SAMPLES = (1, 28, 28), 1.0, 10_000


@cache
def images(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    x, y = read_mnist(folder, split)
    return x.view(-1, *SHAPE), y


def judge(arguments: Namespace) -> nn.Sequential:
    """Return the classifier. Its last layer's input is the 64 features."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))
    path = arguments.results / "vgan_mnist" / "judge.safetensors"
    if not path.exists():
        (x, y), adam = images(arguments.data, "train"), torch.optim.Adam(network.parameters(), 2e-3)
        for rows in torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(128):
            adam.zero_grad()
            nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            adam.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(network.state_dict(), path)
    network.load_state_dict(load_file(path))
    return network.requires_grad_(False)


def frechet(first: Tensor, second: Tensor) -> float:
    """Return the squared Wasserstein distance between Gaussians fitted to two sets of rows."""
    a, b = (rows.double().T.cov().numpy() for rows in (first, second))
    overlap = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0)).sum()
    return (first.mean(0) - second.mean(0)).square().sum().item() + float(np.trace(a + b) - 2 * overlap)


def quality(arguments: Namespace, samples: Tensor) -> dict[str, float]:
    """A digit counts if it is read in at least 2% of the samples."""
    network = judge(arguments)
    real = images(arguments.data, "train" if arguments.validate else "t10k")[0][-SAMPLES:]
    shares = network(samples).argmax(-1).bincount(minlength=10) / len(samples)
    return {
        "Fréchet distance": frechet(network[:-1](samples), network[:-1](real)),
        "digits": (shares >= 0.02).sum().item(),
        "rarest digit (%)": 100 * shares.min().item(),
    }


def measure(arguments: Namespace, settings: dict, seed: int) -> dict[str, float]:
    x, pair, start = images(arguments.data, "train")[0], ib.VGAN(SHAPE, **settings), time.perf_counter()
    x = x[:-SAMPLES] if arguments.validate else x
    last = ib.fit(pair, x, epochs=arguments.epochs, seed=seed, device=arguments.device, progress=False).iloc[
        -1
    ]
    minutes = (time.perf_counter() - start) / 60
    scores = quality(arguments, pair.sample(SAMPLES, seed=seed).cpu())
    return {**scores, "rate": last["rate"], "β": last["beta"], "minutes": minutes}


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--validate", action="store_true", help="judge on the last 10,000 training images")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    title = f"MNIST {'validation' if arguments.validate else 'test'}, {arguments.epochs or 'default'} epochs"
    by_case(arguments, "vgan_mnist", title, measure, variants("VGAN", "GAN", PENALTY))
    x, y = images(arguments.data, "t10k")
    print(f"\nThe classifier's test accuracy: {(judge(arguments)(x).argmax(-1) == y).float().mean():.1%}")
    print("Real training images:", quality(arguments, images(arguments.data, "train")[0][:SAMPLES]))


if __name__ == "__main__":
    main()
