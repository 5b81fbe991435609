"""``DistributedIB``: which columns carry the information."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_ib.core.recipe import ParameterGroup, Recipe, by_decay
from pyro_ib.guides.dib import DIBGuide
from pyro_ib.inference.beta import Anneal
from pyro_ib.inference.fit import fit
from pyro_ib.information.bounds import MARGIN, Bounds, Figure, mean_and_error
from pyro_ib.information.brackets import CODES, COMPARED, bracketed, contrasts
from pyro_ib.methods.rows import REGRESSION_VALIDATION, RowPair
from pyro_ib.models.dib import DIBModel
from pyro_ib.models.likelihoods import chosen_likelihood
from pyro_ib.nn.networks import mlp
from pyro_ib.utils import checks
from pyro_ib.utils.inputs import moved, select, spaced
from pyro_ib.utils.labels import checked_names

RECIPE = Recipe(
    beta=Anneal(3e-3, 1.0, during=(0.1, 1.0)),
    learning_rate=3e-3,
    epochs=(30, 500),
    steps=4000,
    batch_size=256,
    cosine=False,
    average=0.01,
    patience=1.0,
    wait_for_beta=False,
    validations=60,
)
CLASS_PRICE, REGRESSION_PRICE = 0.03, 0.08
DECAY = 15.0
"""The weight decay, times the number of rows."""
KEPT = 0.05
"""A column counts as kept while its code holds more nats than this."""
NEGLIGIBLE_RATE = 1e-3
"""A code with a lower rate lies between 0 and that rate, and its rows need not be compared."""
MEASURED_ROWS, PATH_ROWS, DISTORTION_ROWS = 20_000, 512, 4096
"""The most rows behind ``feature_information``, behind a point's information, and behind its distortion."""
MOST_CELLS = 2**24
"""The size of the largest tensor that a measurement makes, where it can choose."""
MOST_CODES = 100 * CODES
"""The draws that ``feature_information`` shares out among the columns. Each row gets at least one."""
PREFIX = "information_"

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

    guide: DIBGuide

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
        named = _named_groups(groups, checks.count("in_features", in_features))
        if price is None:
            price = CLASS_PRICE if num_classes else REGRESSION_PRICE
        self.groups = [group.columns for group in named]
        self.price = checks.number("price", price)
        self._given_names = [group.name for group in named]

        width = len(named) * checks.count("latent", latent)
        widths = checks.layer_widths([width], hidden)
        likelihood = chosen_likelihood([width, *widths][-1], num_classes, False, 1, varying=False)
        model = DIBModel(width, mlp(width, widths, 0.0), likelihood)
        recipe = RECIPE if num_classes else replace(RECIPE, validation=REGRESSION_VALIDATION)
        super().__init__(model, DIBGuide(self.groups, latent), recipe, vectorize=True, full_batch=False)

        if classes is not None:
            classes = checked_names(classes, likelihood.classes)
        by_name = {group.name: group.columns for group in named if group.name}
        recorded_groups = by_name if isinstance(groups, Mapping) else self.groups
        self.record_arguments(arguments, groups=recorded_groups, classes=classes, price=price)

    @property
    def names(self) -> list[str]:
        """Each group's own name, else its columns' names in the fitted DataFrame, else their numbers."""
        columns = self._column_labels()
        joined = ["+".join(columns[each] for each in group) for group in self.groups]
        return [given or default for given, default in zip(self._given_names, joined, strict=True)]

    def feature_information(self, x: Any, *, seed: int = 0) -> pd.DataFrame:
        """Measure how much the code keeps of each column, or group of columns.

        Args:
            x: The rows to measure on, [rows, features]. At least 2 are needed, and at most 20,000 are read,
                or fewer of a very wide table.
            seed: Decides the draws of the codes, and which rows are compared.

        Returns:
            A row for each of ``names``, in nats; divide by log 2 for bits. The information kept lies between
            ``lower`` and ``upper``, which leave room for the error over rows. ``lower`` cannot pass
            ``ceiling``. ``rate`` is the KL that training pays.
        """
        most = min(max(MOST_CELLS // self.guide.shape[0], COMPARED), MEASURED_ROWS)
        rows = spaced(self.inputs_for(x)[0], most)
        codes = min(math.ceil(MOST_CODES / len(self.groups)), CODES)
        table = [_information(loc, scale, seed, codes) for loc, scale in self._posterior_by_group(rows)]
        return pd.DataFrame(table, pd.Index(self.names, name="feature"))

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
        columns = self.groups[place]
        rows = self.inputs_for(x)[0]
        if labels is not None and len(labels) != len(rows):
            raise ValueError(f"labels must name each of the {len(rows)} rows, not {len(labels)}")

        cpu = torch.device("cpu")
        cells = torch.cat([moved(batch, cpu)[:, columns] for batch in self._batches(rows)]).numpy()
        shown = _rows_of_distinct_values(cells, checks.count("values", values, least=2))
        are_indicators = len(columns) > 1 and np.isin(cells, (0, 1)).all()
        if are_indicators:
            shown = shown[::-1].copy()  # In the order of their columns.
        if labels is not None:
            texts = list(np.asarray(labels, object)[shown])
        elif are_indicators:
            column_names = np.array(self._column_labels())[columns]
            texts = ["+".join(column_names[row > 0]) or "none" for row in cells[shown]]
        else:
            texts = [", ".join(f"{value:.4g}" for value in row) for row in cells[shown]]

        loc, scale = self._posterior_moments(select(rows, torch.from_numpy(shown)))
        overlap = _bhattacharyya(loc[:, place].cpu().double(), scale[:, place].cpu().double())
        index = pd.Index(texts, name=names[place])
        return pd.DataFrame(1 - overlap.numpy(), index, index)

    @staticmethod
    def dropping_order(history: pd.DataFrame) -> pd.Series:
        """Rank the columns by how large a β they withstand, which is the order in which to choose a few.

        Args:
            history: What ``fit`` returned for a ``DistributedIB``.

        Returns:
            The largest β at which each column kept over 0.05 nats, or 0 if it never did, from the highest
            down.
        """
        path = _path(history)
        last_beta = (path > KEPT).mul(history["beta"].loc[path.index], axis=0).max()
        order = np.lexsort([-path.mean().to_numpy(), -last_beta.to_numpy()])
        return last_beta.iloc[order].rename("beta")

    def stability(self, data: Any, seeds: int | Sequence[int] = 5, **options: Any) -> pd.DataFrame:
        """Fit a new pair like this one for each seed, and report how often each column is kept.

        Of columns that say much the same, one fit keeps a few, and its seed decides which. This pair is left
        as it is.

        Args:
            data: The training data, as for ``fit``.
            seeds: The seeds of the fits, or how many, counted from 0.
            options: Further arguments of ``fit``. A share given as ``validation`` is drawn anew by each seed.

        Returns:
            The table of ``selection_frequency``.

        Example:
            >>> import torch
            >>> import pyro_ib as ib
            >>> x = torch.randn(100, 2)
            >>> y = (x[:, 0] > 0).long()
            >>> pair = ib.DistributedIB(2, 2, groups={"signal": [0], "noise": [1]})
            >>> table = pair.stability((x, y), seeds=2, epochs=15, learning_rate=0.02, progress=False)
            >>> float(table.loc["signal", "frequency"])
            1.0
        """
        if np.ndim(seeds) == 0:
            seeds = range(checks.count("seeds", seeds))
        if taken := {"seed", "checkpoint"} & options.keys():
            raise ValueError(f"stability makes several fits, so it takes no {min(taken)}; give seeds")
        histories = []
        for seed in np.ravel(seeds).tolist():
            fresh = DistributedIB(**self.arguments).to(self.device, self.dtype)
            fresh.recipe = self.recipe
            histories.append(fit(fresh, data, seed=seed, **options))
        return self.selection_frequency(histories)

    @staticmethod
    def selection_frequency(histories: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Count how often each column was kept, in fits that you have made with different seeds.

        Args:
            histories: What ``fit`` returned for each.

        Returns:
            A row for each of ``names``, the most often kept first. ``frequency`` is the share of the fits
            that kept over 0.05 nats of it at their selected epoch. ``mean`` and ``std`` are of those nats.
        """
        if isinstance(histories, pd.DataFrame) or not len(histories):
            raise ValueError("give a list of histories, one for each fit")
        nats = pd.concat([_selected_point(history) for history in histories], axis=1)
        if nats.isna().any(axis=None):
            raise ValueError("the histories must be of fits to the same columns")
        table = pd.DataFrame(
            {"frequency": (nats > KEPT).mean(axis=1), "mean": nats.mean(axis=1), "std": nats.std(axis=1)}
        )
        return table.sort_values(["frequency", "mean"], ascending=False).rename_axis("feature")

    def check_fit(self, recipe: Recipe, x: Tensor, y: Tensor) -> None:
        names = self.names
        if len(set(names)) < len(names):
            raise ValueError("two groups have the same name, so their paths could not be told apart")

    def parameter_groups(self, x: Tensor, y: Tensor) -> list[ParameterGroup]:
        # Without decay, a little of each idle column is enough to learn a small table by heart. From the
        # first step, it would empty the codes before the decoder finds an interaction such as XOR.
        weights = [each for name, each in self.named_parameters() if name.endswith("weight")]
        matrices, rest = by_decay(self, [(weights, 0.0)], 0.0)
        return [{**matrices, "late_decay": DECAY / len(x)}, rest]

    def adapt(self, x: Tensor, y: Tensor) -> None:
        self.guide.standardize.adapt(x)
        self.guide.encoder.networks.ramps.adapt(self.guide.standardize(x))
        self.model.likelihood.adapt(y)

    def path_point(self, x: Tensor, y: Tensor) -> dict[str, float]:
        nats = [_lower_bound(loc, scale) for loc, scale in self._posterior_by_group(spaced(x, PATH_ROWS))]
        x, y = spaced((x, y), DISTORTION_ROWS)
        log_likelihood = self.model.likelihood.log_prob(self._decoded(x, draws=2), y).mean(0)
        distortion = -(log_likelihood.sum() / self.labelled(x, y)).item()
        return {
            **{PREFIX + name: kept for name, kept in zip(self.names, nats, strict=True)},
            "path_distortion": distortion,
            "path_cost": distortion + self.price * sum(nats),
        }

    def _column_labels(self) -> list[str]:
        return [str(name) for name in self.column_names.get(0) or range(self.guide.shape[0])]

    def _batches(self, x: Any, draws: int = 1) -> Iterator[Any]:
        cells_a_row = max(self.guide.shape[0], draws * len(self.model.prior.loc))
        step = max(MOST_CELLS // cells_a_row, 1)
        return (select(x, slice(start, start + step)) for start in range(0, len(x), step))

    def _decoded(self, x: Any, draws: int) -> Tensor:
        draw_codes = super()._decoded
        return torch.cat(
            [self.model.decoder(draw_codes(batch, draws)) for batch in self._batches(x, draws)], 1
        )

    def _posterior_moments(self, x: Any) -> tuple[Tensor, Tensor]:
        """Return the codes' means and standard deviations, each [rows, groups, latent]."""
        with self.evaluating():
            normals = [self.guide.posterior(batch).base_dist for batch in self._batches(x)]
        shape = len(x), len(self.groups), -1
        loc = torch.cat([normal.loc for normal in normals])
        scale = torch.cat([normal.scale for normal in normals])
        return loc.view(shape), scale.view(shape)

    def _posterior_by_group(self, x: Any) -> Iterator[tuple[Tensor, Tensor]]:
        if len(x) < 2:
            raise ValueError("information is measured by comparing rows, so give at least 2")
        loc, scale = self._posterior_moments(x)
        return zip(loc.unbind(1), scale.unbind(1), strict=True)


def _rates(loc: Tensor, scale: Tensor) -> Tensor:
    """Return the KL of each row's Gaussian code from the standard Normal."""
    return ((loc**2 + scale**2 - 1) / 2 - scale.log()).sum(1)


def _lower_bound(loc: Tensor, scale: Tensor) -> float:
    """Return the contrastive bound on what one code keeps, from one draw for each row."""
    if _rates(loc, scale).mean() < NEGLIGIBLE_RATE:
        return 0.0
    lower, _, _ = contrasts(loc, scale, codes=1)
    return max(lower.mean().item(), 0.0)


def _information(loc: Tensor, scale: Tensor, seed: int, codes: int) -> dict[str, float | None]:
    """Return one code's row of ``feature_information``."""
    rate, error = mean_and_error(_rates(loc, scale))
    if rate < NEGLIGIBLE_RATE:
        compared = len(loc) / math.ceil(len(loc) / COMPARED)
        return {
            "lower": 0.0,
            "upper": max(rate + MARGIN * error, 0.0),
            "rate": rate,
            "ceiling": math.log(compared),
        }
    by_rate = Bounds(Figure("I(X_j;Z_j)", rate, "upper bound", error), None)
    bounds = bracketed(by_rate, loc, scale, seed, codes=codes)
    assert bounds.bracket is not None
    assert bounds.rate_lower is not None
    lower, upper = bounds.bracket
    return {"lower": lower, "upper": upper, "rate": rate, "ceiling": bounds.rate_lower.ceiling}


def _rows_of_distinct_values(cells: np.ndarray, most: int) -> np.ndarray:
    """Return one row for each distinct value in rising order or, if there are too many, for each quantile."""
    _, first_rows, ranks = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    if len(first_rows) <= most:
        return first_rows
    quantiles = np.quantile(ranks, np.linspace(0.005, 0.995, most), method="nearest")
    return first_rows[np.unique(quantiles)]


def _bhattacharyya(loc: Tensor, scale: Tensor) -> Tensor:
    """Return the Bhattacharyya coefficient of each two diagonal Gaussians, [rows, rows]."""
    variances = scale[:, None] ** 2 + scale**2
    of_means = (loc[:, None] - loc) ** 2 / (4 * variances)
    of_scales = (variances / (2 * scale[:, None] * scale)).log() / 2
    return (-(of_means + of_scales).sum(-1)).exp()


def _path(history: pd.DataFrame) -> pd.DataFrame:
    """Return the nats kept of each column, by its name, at each point of the path."""
    path = history.filter(regex=f"^{PREFIX}").dropna()
    if path.empty:
        raise ValueError("this history holds no path; give what fit returned for a DistributedIB")
    return path.rename(columns=lambda name: name.removeprefix(PREFIX))


def _selected_point(history: pd.DataFrame) -> pd.Series:
    """Return the point of the path that is nearest to the epoch whose weights were kept."""
    path = _path(history)
    if "kept_epoch" not in history.attrs:
        raise ValueError('a history needs attrs["kept_epoch"], as fit returns it')
    distances = (history["epoch"].loc[path.index] - history.attrs["kept_epoch"]).abs()
    return path.loc[distances.idxmin()]


class _Group(NamedTuple):
    name: str
    """The empty string if it has none."""
    columns: list[int]


def _named_groups(groups: Any, columns: int) -> list[_Group]:
    """Return a group for every column, in the order of their first columns."""
    named = [
        _Group(
            name, [checks.count("a column in groups", each, least=0) for each in np.ravel(members).tolist()]
        )
        for name, members in _given_groups(groups, columns)
    ]
    held = [column for group in named for column in group.columns]
    any_empty = not all(group.columns for group in named)
    if any_empty or len(set(held)) < len(held) or max(held, default=0) >= columns:
        raise ValueError(f"groups must hold columns from 0 to {columns - 1}, none twice, and none be empty")
    named += [_Group("", [column]) for column in set(range(columns)) - set(held)]
    return sorted(named, key=lambda group: min(group.columns))


def _given_groups(groups: Any, columns: int) -> list[tuple[str, Any]]:
    """Return each of the three ways of giving groups as their names and columns."""
    if groups is None:
        return []
    if isinstance(groups, Mapping):
        return [(str(name), members) for name, members in groups.items()]
    listed = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if not listed or any(np.ndim(each) for each in listed):
        return [("", members) for members in listed]
    if len(listed) != columns:
        raise ValueError(f"groups must be lists of columns, or name a group for each of the {columns}")
    by_number = defaultdict(list)
    for column, number in enumerate(listed):
        by_number[number].append(column)
    return [("", members) for members in by_number.values()]
