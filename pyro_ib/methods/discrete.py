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

from pyro_ib.core.findings import NOTHING, Finding, kept
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import Recipe
from pyro_ib.guides.discrete import DiscreteGuide
from pyro_ib.information.bounds import Bounds, Figure
from pyro_ib.information.exact import cluster_count
from pyro_ib.information.tables import entropy, mutual_information, normalised
from pyro_ib.models.discrete import DiscreteModel
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs


class DiscreteIB(Pair):
    """The original information bottleneck, which softly clusters the values of X by what they say of Y.

    It is for two discrete variables whose joint table is known. The code T is a cluster, and training
    minimises β I(X;T) − I(T;Y) by gradient descent, with every sum exact. ``discrete_ib`` solves the same
    problem directly; use this class when you want it as a Pyro model and guide. Those take no argument, and
    ``fit`` takes no data.

    Args:
        joint: Probabilities or counts, [values of X, values of Y].
        clusters: The number of values that the code may take; by default as many as X has.

    Example:
        The first two values of X say the same of Y, and so do the last two.

        >>> import pyro_ib as ib
        >>> pair = ib.DiscreteIB([[9, 1], [9, 1], [1, 9], [1, 9]], clusters=2)
        >>> history = ib.fit(pair, beta=0.1, epochs=50, progress=False)
        >>> a, b, c, d = pair.encode().argmax(1).tolist()
        >>> a == b != c == d
        True
        >>> round(pair.bounds().relevance.value, 1)
        0.4
    """

    model: DiscreteModel
    guide: DiscreteGuide

    def __init__(self, joint: Any, clusters: int | None = None) -> None:
        joint = normalised(joint, "joint", axes=2)
        clusters = cluster_count(len(joint), clusters)
        arguments = dict(locals())
        groups = torch.tensor(_alike(joint, clusters)).long()
        table = torch.tensor(joint, dtype=torch.get_default_dtype())
        guide = DiscreteGuide(table.sum(1), groups, clusters)
        super().__init__(DiscreteModel(table, clusters), guide, Recipe(0.1, 0.2, 500))
        self.record_arguments(arguments)

    def encode(self, x: Any = None) -> Tensor:
        """Return the chance q(t | x) that each value of X is put into each cluster.

        Args:
            x: Values of X, as row numbers of the table; by default all of them.

        Returns:
            Probabilities, [rows, clusters].
        """
        encoder = self.guide.logits.detach().softmax(-1)
        if x is None:
            return encoder
        rows = checks.tensor("x", x).reshape(-1)
        bad = (rows < 0) | (rows >= len(encoder)) | (rows != rows.long())
        checks.refuse(bad, rows, "x", f"the table's rows are numbered 0 to {len(encoder) - 1}")
        return encoder[rows.long().to(encoder.device)]

    def predict(self, x: Any = None) -> Tensor:  # type: ignore[override]
        """Predict Y for each value of X, from its cluster alone.

        Args:
            x: Values of X, as row numbers of the table; by default all of them.

        Returns:
            Probabilities, [rows, values of Y].
        """
        return self.encode(x) @ self.model.decoder.detach().softmax(-1)

    def bounds(self) -> Bounds:  # type: ignore[override]
        """Compute how much the clusters keep of X, and how much they say of Y.

        Returns:
            A ``Bounds`` whose ``rate`` is the exact I(X;T) and whose ``relevance`` is the exact I(T;Y), in
            nats.
        """
        joint, encoder = self.arguments["joint"], self.encode().cpu().double().numpy()
        rate, relevance = map(mutual_information, (joint.sum(1)[:, None] * encoder, encoder.T @ joint))
        return Bounds(
            Figure("I(X;T)", rate, "exact", 0.0, entropy(joint.sum(1))),
            Figure("I(T;Y)", relevance, "exact", 0.0, mutual_information(joint)),
        )

    def measure(self, data: Any) -> Bounds:
        self.prepare(data)
        return self.bounds()

    def prepare(self, data: Any) -> Inputs:
        """Refuse any data."""
        if data is not None and not (isinstance(data, tuple | list) and not data):
            raise ValueError("a DiscreteIB holds its own table, so give it no data")
        return ()

    def parameter_groups(self) -> list[dict[str, Any]]:
        # Gradients fade as the encoder hardens; a short memory keeps the steps long.
        return [{"params": [*self.model.parameters(), *self.guide.parameters()], "betas": (0.9, 0.9)}]

    def findings(self) -> Iterator[Finding]:
        yield kept(self.bounds().rate.value, NOTHING)

    def variables(self, run: Pass) -> Iterator[Variable]:
        """The model observes every value of y at once, so one for each row is drawn here."""
        laws = (
            Categorical(logits=self.model.decoder[each["t"]["value"].T]) for each in (run.guide, run.prior)
        )
        for group, law in zip(("posterior_predictive", "prior_predictive"), laws, strict=True):
            yield Variable(group, "y", ("draw", "row"), law.sample())
            if group == "posterior_predictive":
                yield Variable(CHAINS, "probability", ("draw", "row", "class"), law.probs)
        yield Variable("constant_data", "joint", ("row", "class"), self.model.joint)


def _alike(joint: np.ndarray, clusters: int) -> np.ndarray:
    """Group the values of x by k-means on the square roots of p(y | x)."""
    from sklearn.cluster import KMeans

    points = np.sqrt(joint / joint.sum(1, keepdims=True).clip(1e-300))
    distinct, groups = np.unique(points.round(6), axis=0, return_inverse=True)
    if len(distinct) <= clusters:
        return groups.ravel()
    return KMeans(clusters, n_init=10, random_state=0).fit_predict(points, sample_weight=joint.sum(1) + 1e-12)
