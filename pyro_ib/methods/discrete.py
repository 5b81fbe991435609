"""``DiscreteIB``: the bottleneck of a known table. Its objective is in ``models/discrete.py``."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import Categorical
from torch import Tensor, nn

from pyro_ib.core.findings import NOTHING, Finding, kept
from pyro_ib.core.pair import Pair
from pyro_ib.core.passes import CHAINS, Pass, Variable
from pyro_ib.core.recipe import ParameterGroup, Recipe
from pyro_ib.guides.discrete import DiscreteGuide
from pyro_ib.information import tables
from pyro_ib.information.bounds import Bounds, Figure
from pyro_ib.information.exact import cluster_count
from pyro_ib.models.discrete import DiscreteModel
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import Inputs

EXACT = "on a DiscreteIB, whose sums are exact"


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

    def __init__(self, joint: ArrayLike, clusters: int | None = None) -> None:
        joint = tables.normalised(joint, "joint", axes=2)
        clusters = cluster_count(len(joint), clusters)
        arguments = dict(locals())
        first_clusters = torch.tensor(_k_means(joint, clusters)).long()
        table = torch.tensor(joint, dtype=torch.get_default_dtype())
        guide = DiscreteGuide(table.sum(1), first_clusters, clusters)
        super().__init__(DiscreteModel(table, clusters), guide, Recipe(0.1, 0.2, 500))
        self.record_arguments(arguments)

    def encode(self, x: Any = None) -> Tensor:
        """Return the probability q(t | x) that each value of X is put into each cluster.

        Args:
            x: Values of X, as row numbers of the table; by default all of them.

        Returns:
            Probabilities, [rows, clusters].
        """
        encoder = self.guide.logits.detach().softmax(-1)
        return encoder if x is None else encoder[_row_numbers(x, len(encoder)).to(encoder.device)]

    def predict(self, x: Any = None, draws: int = 64, *, seed: int = 0) -> Tensor:
        """Predict Y for each value of X, from its cluster alone.

        Args:
            x: Values of X, as row numbers of the table; by default all of them.
            draws: It has no effect, since the sum over the clusters is exact.
            seed: Nor has this.

        Returns:
            Probabilities, [rows, values of Y].
        """
        checks.unused(EXACT, draws=draws != 64, seed=seed != 0)
        return self.encode(x) @ self.model.decoder.detach().softmax(-1)

    def as_module(self, draws: int = 64, *, seed: int = 0) -> nn.Module:
        """Return the logarithm of ``predict`` as a module that shares the pair's weights.

        It takes row numbers of the table, [rows], or distributions over the values of X, such as one-hot
        rows, [rows, values of X]. Gradients reach those distributions.

        Args:
            draws: It has no effect, since the sum over the clusters is exact.
            seed: Nor has this.
        """
        checks.unused(EXACT, draws=draws != 64, seed=seed != 0)
        return ExactPredictor(self)

    def bounds(
        self,
        x: Any = None,
        y: ArrayLike | None = None,
        draws: int = 64,
        *,
        entropy: float | None = None,
        seed: int = 0,
        groups: ArrayLike | None = None,
        ordered: bool | None = None,
    ) -> Bounds:
        """Compute how much the clusters keep of X, and how much they say of Y.

        Args:
            x: It must be left out, since the pair holds its own table.
            y: So must this.
            draws: It has no effect, since every sum is exact.
            entropy: Nor has this.
            seed: Nor has this.
            groups: Nor has this.
            ordered: Nor has this.

        Returns:
            A ``Bounds`` whose ``rate`` is the exact I(X;T) and whose ``relevance`` is the exact I(T;Y), in
            nats.
        """
        self.prepare(x)
        self.prepare(y)
        checks.unused(
            EXACT,
            draws=draws != 64,
            entropy=entropy is not None,
            seed=seed != 0,
            groups=groups is not None,
            ordered=ordered is not None,
        )
        p_xy = self.arguments["joint"]
        p_x = p_xy.sum(1)
        encoder = self.encode().cpu().double().numpy()
        rate = tables.mutual_information(p_x[:, None] * encoder)
        relevance = tables.mutual_information(encoder.T @ p_xy)
        return Bounds(
            Figure("I(X;T)", rate, "exact", 0.0, tables.entropy(p_x)),
            Figure("I(T;Y)", relevance, "exact", 0.0, tables.mutual_information(p_xy)),
        )

    # Hooks of ``Pair``.

    def prepare(self, data: Any) -> Inputs:
        """Refuse any data."""
        if data is not None and not (isinstance(data, tuple | list) and not data):
            raise ValueError("a DiscreteIB holds its own table, so give it no data")
        return ()

    def parameter_groups(self, *sample: Any, **unused: Any) -> list[ParameterGroup]:
        # Gradients fade as the encoder hardens; a short memory keeps the steps long.
        return [{"params": [*self.model.parameters(), *self.guide.parameters()], "betas": (0.9, 0.9)}]

    def measure(self, data: Any, groups: ArrayLike | None = None) -> Bounds:
        return self.bounds(data, groups=groups)

    def findings(self, *inputs: Any, **unused: Any) -> Iterator[Finding]:
        yield kept(self.bounds().rate.value, NOTHING)

    def variables(self, run: Pass) -> Iterator[Variable]:
        """The model observes every value of y at once, so one for each row is drawn here."""
        predictive = Categorical(logits=self.model.decoder[run.guide["t"]["value"].T])
        yield Variable("posterior_predictive", "y", ("draw", "row"), predictive.sample())
        yield Variable(CHAINS, "probability", ("draw", "row", "class"), predictive.probs)
        predictive = Categorical(logits=self.model.decoder[run.prior["t"]["value"].T])
        yield Variable("prior_predictive", "y", ("draw", "row"), predictive.sample())
        yield Variable("constant_data", "joint", ("row", "class"), self.model.joint)


class ExactPredictor(nn.Module):
    """log Σ_x w(x) Σ_t q(t | x) p(y | t), for each row's weights w over the values of X."""

    def __init__(self, pair: DiscreteIB) -> None:
        super().__init__()
        self.pair = pair
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        predictions = self.pair.guide.logits.softmax(-1) @ self.pair.model.decoder.softmax(-1)
        values = len(predictions)
        if x.ndim == 1:
            return predictions[_row_numbers(x, values).to(predictions.device)].log()
        if x.shape[1:] != (values,):
            raise ValueError(f"x must have shape [rows] or [rows, {values}], not {list(x.shape)}")
        return (x.to(predictions) @ predictions).log()


def _row_numbers(x: Any, count: int) -> Tensor:
    rows = checks.tensor("x", x).reshape(-1)
    outside = (rows < 0) | (rows >= count) | (rows != rows.long())
    checks.refuse(outside, rows, "x", f"the table's rows are numbered 0 to {count - 1}")
    return rows.long()


def _k_means(joint: np.ndarray, clusters: int) -> np.ndarray:
    """Group the values of x by k-means on the square roots of p(y | x)."""
    from sklearn.cluster import KMeans

    points = np.sqrt(joint / joint.sum(1, keepdims=True).clip(1e-300))
    distinct, groups = np.unique(points.round(6), axis=0, return_inverse=True)
    if len(distinct) <= clusters:
        return groups.ravel()
    return KMeans(clusters, n_init=10, random_state=0).fit_predict(points, sample_weight=joint.sum(1) + 1e-12)
