"""Tishby's bottleneck on a small table, trained by stock Pyro SVI and checked against the exact solver."""

import numpy as np
import pyro

import pyro_ib as ib

pyro.set_rng_seed(0)
counts = np.array([[40, 5, 1], [35, 9, 2], [4, 30, 6], [2, 25, 12], [1, 3, 45]])

pair = ib.DiscreteIB(counts, clusters=3)
svi = pyro.infer.SVI(pair.model, pair.guide, pyro.optim.Adam({"lr": 0.1}), ib.BetaELBO(beta=0.2))
for _ in range(500):
    svi.step()

bounds, exact = pair.bounds(), ib.discrete_ib(counts, beta=0.2, clusters=3)
accuracy = (0.2 * bounds.rate.value - bounds.relevance.value) / exact.objective
print(f"{bounds}\nSVI reached {accuracy:.2%} of the solver's objective")
