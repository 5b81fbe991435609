"""GIB's accuracy against its two rates, as each β is raised tenfold, twice."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from matplotlib import pyplot as plt

import pyro_ib as ib
from benchmarks import graphs
from benchmarks.common import options, print_table, remembered, summary
from benchmarks.gib_robustness import accuracy, trained

DEFAULTS = ib.GIB(1, 2).recipe.beta


def measure(arguments: Namespace, model: str, term: str, beta: float, seed: int) -> dict[str, float]:
    data = graphs.load(arguments.data, arguments.graph)
    pair = trained(model, data, seed, beta={term: beta}, device=arguments.device)
    rates = pair.bounds(data).layers["rate"].groupby("term").sum()
    return {"rate": rates[term], "accuracy": accuracy(pair, data)}


def main() -> None:
    parser = options(__doc__, seeds=5)
    parser.add_argument("--graph", default="cora meta 0.25")
    parser.add_argument("--picture", type=Path, default=Path("docs/gib-rates.png"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for ax, (term, default) in zip(panels, DEFAULTS.items(), strict=True):
        for model in ("GIB-Bern", "GIB-Cat"):
            runs = [
                remembered(
                    arguments.results / "gib_beta",
                    {"graph": arguments.graph, "model": model, "term": term, "beta": beta, "seed": seed},
                    partial(measure, arguments, model, term, beta, seed),
                )
                for beta in (default, 10 * default, 100 * default)
                for seed in arguments.seeds
            ]
            by_beta = pd.DataFrame(runs).groupby("beta")[["rate", "accuracy"]]
            print_table(f"{model}, by the β of {term}", by_beta.agg(partial(summary, digits=2)))
            mean, spread = by_beta.mean(), by_beta.std()
            ax.errorbar(mean.rate, mean.accuracy, spread.accuracy, spread.rate, "o-", label=model)
        betas = f"{100 * default:g}, {10 * default:g}, {default:g}"
        ax.set(xlabel=f"{term.upper()} (nats per node); from the left, β = {betas}")
        ax.margins(0.12)
    panels[0].set(ylabel="test accuracy (%)")
    panels[0].legend(frameon=False)
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
