"""Deep VIB on MNIST, beside the same network at β = 0."""

import gzip
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered, summary

ATTACK_SIZES = (0.05, 0.1, 0.2)
ATTACK_DRAWS = 16


def read_mnist(folder: Path, part: str, name: str = "mnist") -> tuple[Tensor, Tensor]:
    """Return images in [0, 1], [rows, 784], and their labels."""
    images = gzip.decompress((folder / name / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / name / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = torch.tensor(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784))
    return pixels / 255, torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


def calibration_error(probabilities: Tensor, y: Tensor, bins: int = 15) -> float:
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    confidence, guess = probabilities.max(-1)
    where = (confidence * bins).long().clamp(max=bins - 1)
    gaps = torch.zeros(bins).index_add(0, where, confidence - (guess == y).float())
    return gaps.abs().sum().item() / len(y)


def sign_gradient(pair: ib.VIB, x: Tensor, y: Tensor) -> Tensor:
    """Return the direction of the fast gradient sign attack on the prediction averaged over draws.

    The loss is the log-odds of the true class. It has the gradient sign of the log-loss, but does
    not round to zero where the network is very sure, which would pass for robustness.
    """
    x = x.clone().requires_grad_()
    log_p = pair.model.likelihood(pair.guide.posterior(x).rsample((ATTACK_DRAWS,))).logits.logsumexp(0)
    true = nn.functional.one_hot(y, 10).bool().to(log_p.device)
    odds = log_p[true] - log_p.masked_fill(true, -torch.inf).logsumexp(-1)
    return -torch.autograd.grad(odds.sum(), x)[0].sign()


def measure(arguments: Namespace, beta: float, seed: int) -> dict[str, float]:
    x, y = read_mnist(arguments.data, "train")
    if arguments.validate:
        x, y, x_test, y_test = x[:50_000], y[:50_000], x[50_000:], y[50_000:]
    else:
        x_test, y_test = read_mnist(arguments.data, "t10k")
    centre = x.mean(0)

    def scaled(images: Tensor) -> Tensor:
        return 2 * (images - centre)

    torch.manual_seed(seed)
    layers = [
        nn.Dropout(arguments.dropout),
        nn.Linear(784, 1024),
        nn.ReLU(),
        nn.Linear(1024, 1024),
        nn.ReLU(),
    ]
    pair = ib.VIB(784, 10, latent=64, encoder=nn.Sequential(*layers))
    start = time.perf_counter()
    ib.fit(
        pair,
        (scaled(x), y),
        beta,
        arguments.epochs,
        200,
        seed=seed,
        device=arguments.device,
        learning_rate=1e-3,
    )
    print(f"β = {beta:g}, seed {seed}: {time.perf_counter() - start:.0f} s on {arguments.threads} threads")

    probabilities = pair.predict(scaled(x_test)).cpu()
    bounds = pair.bounds(scaled(x_test), y_test)
    row = {
        "error (%)": 100 * (probabilities.argmax(-1) != y_test).float().mean().item(),
        "log-loss (nats)": nn.functional.nll_loss(probabilities.log(), y_test).item(),
        "calibration error (%)": 100 * calibration_error(probabilities, y_test),
        "rate, upper bound (nats)": bounds.rate.value,
        "relevance, lower bound (nats)": bounds.relevance.value,
    }
    direction = sign_gradient(pair, scaled(x_test), y_test)
    for size in ATTACK_SIZES:
        guess = pair.predict(scaled((x_test + size * direction).clamp(0, 1))).argmax(-1).cpu()
        row[f"accuracy under attack, ε = {size} (%)"] = 100 * (guess == y_test).float().mean().item()
    return row


def main() -> None:
    parser = options(__doc__, seeds=3)
    parser.add_argument("--betas", type=float, nargs="+", default=[1e-3, 0.0])
    parser.add_argument("--dropout", type=float, default=0.2)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--validate", action="store_true", help="score on the last 10,000 training images")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    split = "validation" if arguments.validate else "test"
    fixed = {"split": split, "dropout": arguments.dropout, "epochs": arguments.epochs}
    columns = {}
    for beta in arguments.betas:
        keys = [{**fixed, "beta": beta, "seed": seed} for seed in arguments.seeds]
        folder = arguments.results / "vib_mnist"
        runs = [remembered(folder, key, partial(measure, arguments, beta, key["seed"])) for key in keys]
        figures = pd.DataFrame(runs).drop(columns=list(keys[0]))
        columns[f"β = {beta:g}"] = {
            name: summary(values, 3 if name.startswith(("log", "relevance")) else 2)
            for name, values in figures.items()
        }
    print_table(f"MNIST {split} images, mean ± sd over seeds {arguments.seeds}", pd.DataFrame(columns))


if __name__ == "__main__":
    main()
