r"""The information bottleneck of a known table (Tishby, Pereira and Bialek, 1999), as a Pyro pair.

The loss is :math:`-E \log p(y \mid t) + \beta E_x KL(q(t \mid x) \| r(t))`, summed exactly over x, y and t.
With the best decoder and prior it is :math:`H(Y) - I(T;Y) + \beta I(X;T)`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pyro.distributions import Categorical
from torch import Tensor

from pyro_ib import checks
from pyro_ib.guides.discrete import DiscreteGuide
from pyro_ib.inference.exact import cluster_count
from pyro_ib.information.bounds import Bounds, Figure, divergence
from pyro_ib.information.tables import entropy, mutual_information, normalised
from pyro_ib.models.discrete import DiscreteModel
from pyro_ib.pair import CHAINS, Inputs, Pair, Recipe, Variable


class DiscreteIB(Pair):
    """A categorical code of x. ``model`` and ``guide`` take no argument, and ``fit`` no data.

    Args:
        joint: A table [X, Y] of probabilities or counts.
        clusters: The values that the code may take; by default as many as X has.
    """

    model: DiscreteModel
    guide: DiscreteGuide
    _plate_nesting = 2

    def __init__(self, joint: Any, clusters: int | None = None) -> None:
        joint = normalised(joint, "joint", axes=2)
        clusters = cluster_count(len(joint), clusters)
        super().__init__(locals())
        groups = torch.tensor(_alike(joint, clusters)).long()
        table = torch.tensor(joint, dtype=torch.get_default_dtype())
        self.model, self.guide = DiscreteModel(table, clusters), DiscreteGuide(table.sum(1), groups, clusters)
        self._as_built = self._fingerprint()

    def encode(self, x: Any = None) -> Tensor:
        """Return q(t | x), [rows, clusters], for the given row numbers of the table or for all."""
        encoder = self.guide.logits.detach().softmax(-1)
        if x is None:
            return encoder
        rows = checks.tensor("x", x).reshape(-1)
        bad = (rows < 0) | (rows >= len(encoder)) | (rows != rows.long())
        checks.refuse(bad, rows, "x", f"the table's rows are numbered 0 to {len(encoder) - 1}")
        return encoder[rows.long().to(encoder.device)]

    def predict(self, x: Any = None) -> Tensor:
        """Return the probabilities of y through the code, [rows, values of y]."""
        return self.encode(x) @ self.model.decoder.detach().softmax(-1)

    def bounds(self) -> Bounds:
        """Return the encoder's exact I(X;T) and I(T;Y)."""
        joint, encoder = self._arguments["joint"], self.encode().double().cpu().numpy()
        rate, relevance = map(mutual_information, (joint.sum(1)[:, None] * encoder, encoder.T @ joint))
        return Bounds(
            Figure("I(X;T)", rate, "exact", 0.0, entropy(joint.sum(1))),
            Figure("I(T;Y)", relevance, "exact", 0.0, mutual_information(joint)),
        )

    def _inputs(self, data: Any) -> Inputs:
        if data is not None and not (isinstance(data, tuple | list) and not data):
            raise ValueError("a DiscreteIB holds its own table, so give it no data")
        return ()

    def _labelled(self, *inputs: Any) -> int:
        return len(self.model.joint)

    def _recipe(self) -> Recipe:
        return Recipe(beta=0.1, learning_rate=0.2, epochs=(500, 500))

    def _parameter_groups(self, labelled: int) -> list[dict[str, Any]]:
        # Gradients fade as the encoder hardens; a short memory keeps the steps long.
        return [{"params": list(self.parameters()), "betas": (0.9, 0.9)}]

    def _measure(self, data: Any) -> Bounds:
        return self.bounds()

    def _variables(self, inputs: Inputs, draws: int, batch_size: int) -> Iterator[Variable]:
        posterior, prior = Categorical(logits=self.guide.logits), Categorical(logits=self.model.prior)
        t, dims = posterior.sample((draws,)), ("draw", "row")
        yield Variable("posterior", "t", dims, t, "row")
        yield Variable("prior", "t", dims, blind := prior.sample(t.shape), "row")
        yield Variable(
            "prior_predictive", "y", dims, Categorical(logits=self.model.decoder[blind]).sample(), "row"
        )
        yield Variable(CHAINS, "probability", (*dims, "class"), self.model.decoder[t].softmax(-1), "row")
        yield Variable(CHAINS, "rate", dims, posterior.log_prob(t) - prior.log_prob(t), "row")
        yield Variable(
            "posterior_predictive", "y", dims, Categorical(logits=self.model.decoder[t]).sample(), "row"
        )
        yield Variable("constant_data", "rate", ("row",), divergence(posterior, prior, t), "row")
        yield Variable("constant_data", "joint", ("row", "class"), self.model.joint, "row")


def _alike(joint: np.ndarray, clusters: int) -> np.ndarray:
    """Group the values of x by k-means on the square roots of p(y | x)."""
    from sklearn.cluster import KMeans

    points = np.sqrt(joint / joint.sum(1, keepdims=True).clip(1e-300))
    distinct, groups = np.unique(points.round(6), axis=0, return_inverse=True)
    if len(distinct) <= clusters:
        return groups.ravel()
    return KMeans(clusters, n_init=10, random_state=0).fit_predict(points, sample_weight=joint.sum(1) + 1e-12)
