"""``DistributedIB``: which columns carry the information."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_ib.core.recipe import Recipe, by_decay
from pyro_ib.guides.dib import DIBGuide
from pyro_ib.inference.beta import Anneal
from pyro_ib.information.bounds import Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import bracketed
from pyro_ib.methods.rows import RowPair
from pyro_ib.models.dib import DIBModel
from pyro_ib.models.likelihoods import chosen_likelihood
from pyro_ib.nn.networks import mlp
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import spaced
from pyro_ib.utils.labels import checked_names

MEASURED, ON_PATH, SCORED = 20_000, 512, 4096
"""The most rows behind ``feature_information``, behind a point's information, and behind its distortion."""
DECAY = 15.0
Groups = Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[int]]


class DistributedIB(RowPair):
    """The Distributed Information Bottleneck, which finds how much of each column a prediction needs.

    Each column of a table gets a noisy code of its own, one decoder reads them all, and training charges β
    for each nat that a code keeps. By default one ``fit`` raises β from 0.003 to 1, so that the columns drop
    out one after another, the least useful first. That course is called the *path*.

    The history then has ``information_<name>``, a lower bound in nats on what is kept of each column, and
    ``path_distortion``, the target's negative log-likelihood. The pair is left at the epoch with the least
    distortion + ``price`` × information. ``model`` and ``guide`` take ``(x, y=None)``.

    Args:
        in_features: The number of columns.
        num_classes: The number of classes; ``None`` for regression.
        groups: Columns that share a code, such as the indicators of one category. Give lists of column
            numbers, a dict of such lists by name, or a group number for each column. A column that no list
            holds is on its own.
        classes: The classes' names, in the order of ``predict``'s columns. If ``y`` holds strings, they are
            by default its labels, sorted.
        latent: The width of each code.
        hidden: The widths of the decoder's layers.
        price: How many nats of the target a nat of the columns must buy to be worth keeping. By default it is
            0.03, or 0.08 for regression, whose likelihood gains from every finer digit.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> x = torch.randn(100, 3)
        >>> y = (x[:, 0] > 0).long()
        >>> pair = ib.DistributedIB(3, 2, groups={"signal": [0], "noise": [1, 2]})
        >>> history = ib.fit(pair, (x, y), epochs=15, learning_rate=0.02, progress=False)
        >>> kept = pair.feature_information(x)
        >>> list(kept.index), list(kept.columns)
        (['signal', 'noise'], ['lower', 'upper', 'rate', 'ceiling'])
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int | None = None,
        groups: Groups | None = None,
        *,
        classes: Sequence[str] | None = None,
        latent: int = 2,
        hidden: Sequence[int] = (128, 128),
        price: float | None = None,
    ) -> None:
        arguments = dict(locals())
        named = _named(groups, checks.count("in_features", in_features))
        price = (0.03 if num_classes else 0.08) if price is None else price
        self.groups, self.price = [columns for _, columns in named], checks.number("price", price)
        width = len(named) * checks.count("latent", latent)
        widths = checks.layer_widths([width], hidden)
        likelihood = chosen_likelihood([width, *widths][-1], num_classes, False, 1, varying=False)
        beta = Anneal(3e-3, 1.0, during=(0.1, 1.0))
        super().__init__(
            DIBModel(width, mlp(width, widths, 0.0), likelihood),
            DIBGuide(self.groups, latent),
            Recipe(
                beta,
                3e-3,
                (30, 500),
                4000,
                256,
                cosine=False,
                average=0.01,
                patience=1.0,
                wait_for_beta=False,
                validations=60,
            ),
            vectorize=True,
            full_batch=False,
        )
        if classes is not None:
            classes = checked_names(classes, likelihood.classes)
        self._given_names = [name for name, _ in named]
        by_name = isinstance(groups, Mapping)
        self.record_arguments(
            arguments,
            classes=classes,
            price=price,
            groups=dict(n for n in named if n[0]) if by_name else self.groups,
        )

    @property
    def names(self) -> list[str]:
        """Each group's own name, else its columns' names in the fitted DataFrame, else their numbers."""
        columns = list(map(str, self.column_names.get(0) or range(self.guide.shape[0])))
        joined = ["+".join(columns[each] for each in group) for group in self.groups]
        return [name or other for name, other in zip(self._given_names, joined, strict=True)]

    def feature_information(self, x: Any, *, seed: int = 0) -> pd.DataFrame:
        """Measure how much the code keeps of each column, or group of columns.

        Args:
            x: The rows to measure on, [rows, features]. At least 2 are needed, and at most 20,000 are read.
            seed: Decides the draws of the codes, and which rows are compared.

        Returns:
            A row for each of ``names``, in nats; divide by log 2 for bits. The information kept lies between
            ``lower`` and ``upper``, which leave room for the error over rows. ``lower`` cannot pass
            ``ceiling``. ``rate`` is the KL that training pays.
        """
        rows = []
        for bounds in self._by_group(spaced(self.inputs_for(x)[0], MEASURED), seed):
            assert bounds.bracket
            assert bounds.rate_lower
            rows.append((*bounds.bracket, bounds.rate.value, bounds.rate_lower.ceiling))
        return pd.DataFrame(rows, pd.Index(self.names, name="feature"), ["lower", "upper", "rate", "ceiling"])

    def told_apart(self, x: Any, feature: str | int, values: int = 32, labels: Any = None) -> pd.DataFrame:
        """Show which values of one column the code still tells apart, and which it treats as the same.

        Args:
            x: The rows whose values are compared, [rows, features].
            feature: One of ``names``, or its place among them.
            values: The most values to show. If ``x`` has more, quantiles are taken.
            labels: What to call each row's value, [rows], such as the column before it was scaled.

        Returns:
            A square table with an entry for each two values, from 0 (not told apart) to 1 (always). It is 1
            less the Bhattacharyya coefficient of their posteriors.
        """
        names = self.names
        if feature not in names and feature not in range(len(names)):
            raise ValueError(f"there is no feature {feature!r}; there are {', '.join(names[:20])}")
        place = names.index(feature) if isinstance(feature, str) else feature
        rows = self.inputs_for(x)[0].cpu()
        cells = rows[:, self.groups[place]].numpy()
        _, first, kind = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        if len(first) > checks.count("values", values, least=2):
            first = first[np.unique(np.quantile(kind, np.linspace(0.005, 0.995, values), method="nearest"))]
        indicators = cells.shape[1] > 1 and np.isin(cells, (0, 1)).all()
        first = first[::-1].copy() if indicators else first
        loc, scale = (each[:, place].cpu().double() for each in self._laws(rows[first]))
        spread = scale[:, None] ** 2 + scale**2
        distance = (loc[:, None] - loc) ** 2 / (4 * spread) + (
            spread / (2 * scale[:, None] * scale)
        ).log() / 2
        columns = np.array(self.column_names.get(0) or range(rows.shape[1]), str)[self.groups[place]]
        texts = [
            "+".join(columns[row > 0]) or "none" if indicators else ", ".join(f"{v:.4g}" for v in row)
            for row in cells[first]
        ]
        if labels is not None and len(labels) != len(rows):
            raise ValueError(f"labels must name each of the {len(rows)} rows, not {len(labels)}")
        index = pd.Index(texts if labels is None else np.asarray(labels, object)[first], name=names[place])
        return pd.DataFrame(1 - (-distance.sum(-1)).exp().numpy(), index, index)

    @staticmethod
    def dropping_order(history: pd.DataFrame) -> pd.Series:
        """Rank the columns by how large a β they withstand, which is the order in which to choose a few.

        Args:
            history: What ``fit`` returned for a ``DistributedIB``.

        Returns:
            The largest β at which each column kept over 0.05 nats, or 0 if it never did, from the highest
            down.
        """
        path = history.filter(regex="^information_").dropna()
        if path.empty:
            raise ValueError("this history holds no path; give what fit returned for a DistributedIB")
        last = (path > 0.05).mul(history["beta"].loc[path.index], axis=0).max()
        order = np.lexsort([-path.mean().to_numpy(), -last.to_numpy()])
        return last.iloc[order].rename(lambda name: name.removeprefix("information_")).rename("beta")

    def path_point(self, x: Tensor, y: Tensor) -> dict[str, float]:
        found: list[Any] = self._by_group(spaced(x, ON_PATH), 0, codes=1)
        kept = {
            f"information_{n}": max(b.rate_lower.value, 0) for n, b in zip(self.names, found, strict=True)
        }
        x, y = spaced((x, y), SCORED)
        fits = self.model.likelihood.log_prob(self._decoded(x, 2), y).mean(0)
        distortion = -(fits.sum() / self.labelled(x, y)).item()
        return {
            **kept,
            "path_distortion": distortion,
            "path_cost": distortion + self.price * sum(kept.values()),
        }

    def adapt(self, x: Tensor, y: Tensor) -> None:
        self.guide.standardize.adapt(x)
        self.guide.encoder.networks.ramps.adapt(self.guide.standardize(x))
        self.model.likelihood.adapt(y)

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor) -> None:
        if len(set(self.names)) < len(self.names):
            raise ValueError("two groups have the same name, so their paths could not be told apart")

    def parameter_groups(self, x: Tensor, y: Tensor) -> list[dict[str, Any]]:
        # Without decay, a little of each idle column is enough to learn a small table by heart. From the
        # first step, it would empty the codes before the decoder finds an interaction such as XOR.
        weights = [each for name, each in self.named_parameters() if name.endswith("weight")]
        matrices, rest = by_decay(self, [(weights, 0.0)], 0.0)
        return [{**matrices, "late_decay": DECAY / len(x)}, rest]

    def _decoded(self, x: Tensor, draws: int) -> Tensor:
        return self.model.decoder(super()._decoded(x, draws))

    def _laws(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return means and deviations, [rows, groups, latent]."""
        with self.evaluating():
            laws = [self.guide.posterior(part).base_dist for part in x.split(1024)]
        shape = len(x), len(self.groups), -1
        return torch.cat([q.loc for q in laws]).view(shape), torch.cat([q.scale for q in laws]).view(shape)

    def _by_group(self, x: Tensor, seed: int, **options: Any) -> list[Bounds]:
        if len(x) < 2:
            raise ValueError("information is measured by comparing rows, so give at least 2")
        found = []
        for loc, scale in zip(*(each.unbind(1) for each in self._laws(x)), strict=True):
            value, error = mean_and_error(((loc**2 + scale**2 - 1) / 2 - scale.log()).sum(1))
            rate = Bounds(Figure("I(X_j;Z_j)", value, "upper bound", error), None)
            found.append(bracketed(rate, loc, scale, seed, **options))
        return found


def _named(groups: Any, columns: int) -> list[tuple[str, list[int]]]:
    """Return each group's name, if it has one, and its columns, in the order of their first columns."""
    if isinstance(groups, Mapping):
        given = [(str(name), each) for name, each in groups.items()]
    else:
        listed = [] if groups is None else list(groups.tolist() if hasattr(groups, "tolist") else groups)
        given = [("", each) for each in listed]
        if listed and all(np.ndim(each) == 0 for each in listed):
            if len(listed) != columns:
                raise ValueError(
                    f"groups must be lists of columns, or name a group for each of the {columns}"
                )
            given = [("", [k for k in range(columns) if listed[k] == each]) for each in dict.fromkeys(listed)]
    named = [
        (name, [checks.count("a column in groups", k, 0) for k in np.ravel(each).tolist()])
        for name, each in given
    ]
    held = [column for _, group in named for column in group]
    if len(set(held)) < len(held) or max(held, default=0) >= columns or not all(group for _, group in named):
        raise ValueError(f"groups must hold columns from 0 to {columns - 1}, none twice, and none be empty")
    named += [("", [column]) for column in sorted({*range(columns)} - {*held})]
    return sorted(named, key=lambda each: min(each[1]))
