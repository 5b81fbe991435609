"""The discriminator's constraint at several budgets, and VGAN on mixtures of Gaussians."""

from argparse import Namespace

import torch
from torch import Tensor

import pyro_ib as ib
from benchmarks.common import by_case, options, variants

CENTRES = torch.cartesian_prod(*[torch.arange(-4.0, 5, 2)] * 2)
SPREAD = 0.05
BUDGETS = (0.05, 0.2, 0.5, 1000.0)


def grid(rows: int) -> Tensor:
    return CENTRES[torch.randint(25, (rows,))] + SPREAD * torch.randn(rows, 2)


def quality(samples: Tensor) -> dict[str, float]:
    """A sample is good within 3 sd of a centre. A mode counts with a tenth of its fair share of good ones."""
    distance, nearest = torch.cdist(samples.cpu(), CENTRES).min(1)
    good = distance < 3 * SPREAD
    modes = (nearest[good].bincount(minlength=25) >= len(samples) / 250).sum()
    spread = (distance[good].square().mean() / 2).sqrt() / SPREAD
    within = 100 * good.float().mean().item()
    return {"modes": modes.item(), "within 3 sd (%)": within, "their spread over the true one": spread.item()}


def constraint(arguments: Namespace, budget: float, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    y = (torch.arange(20_000) % 4 == 0).float()
    x, held_out = (torch.randn(len(y), 8) + y[:, None] for _ in range(2))
    pair = ib.VDB(8, budget)
    ib.fit(pair, (x, y), seed=seed, device=arguments.device, progress=False)
    return {"rate on new rows": pair.bounds(held_out, y).rate.value, "β": pair.beta["z"]}


def generation(arguments: Namespace, settings: dict, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    pair = ib.VGAN(2, **settings)
    last = ib.fit(pair, grid(20_000), seed=seed, device=arguments.device, progress=False).iloc[-1]
    return {**quality(pair.sample(10_000)), "rate": last["rate"], "β": last["beta"]}


def clusters(arguments: Namespace, columns: int, seed: int) -> dict[str, float]:
    torch.manual_seed(100 + seed)
    centres, pair = 2 * torch.randn(8, columns), ib.VGAN(columns)
    real = centres[torch.randint(8, (6400,))] + 0.3 * torch.randn(6400, columns)
    ib.fit(pair, real, seed=seed, device=arguments.device, progress=False)
    distance, nearest = torch.cdist(pair.sample(10_000).cpu(), centres).min(1)
    counts = nearest[distance < 0.3 * (columns**0.5 + 2)].bincount(minlength=8)
    return {"modes": (counts >= 125).sum().item(), "near one (%)": counts.sum().item() / 100}


def main() -> None:
    arguments = options(__doc__, seeds=3, data=False).parse_args()
    torch.set_num_threads(arguments.threads)
    by_case(arguments, "vgan_grid", "VDB alone", constraint, {budget: budget for budget in BUDGETS})
    by_case(arguments, "vgan_grid", "The grid", generation, variants("VGAN", "GAN", 1.0))
    by_case(arguments, "vgan_grid", "Eight clusters, by columns", clusters, {10: 10})


if __name__ == "__main__":
    main()
