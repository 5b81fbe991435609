"""Deep VIB as scikit-learn estimators, which take arrays or DataFrames with any kind of column."""

from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pyro_ib.inference.fit import fit
from pyro_ib.inference.splits import split_rows
from pyro_ib.information.units import group_numbers
from pyro_ib.methods.dib import DistributedIB
from pyro_ib.tables import fitting as tabular
from pyro_ib.tables import frames
from pyro_ib.tables.fitting import Arrays, TablePair
from pyro_ib.tables.frames import FrameColumns, Matrix, SparseColumns, Table
from pyro_ib.tables.targets import read_groups
from pyro_ib.utils import checks
from pyro_ib.utils.indexes import require_one_order
from pyro_ib.utils.rng import seeded
from pyro_ib.utils.target_checks import refuse_wild_targets

LEAST_HELD_OUT = 10
LEAST_FOR_INTERVALS = 30
"""From so many rows a regression holds some out, since its errors on training rows are too small."""
LATENT = 16
METHODS = ("vib", "ceb", "dib")
SHARED_ARGUMENTS = """Args:
        beta: What the loss charges for each nat that the code keeps of a row. A larger value keeps less. By
            default it is 0.01, or up to 0.1 for a regression on under 10,000 rows. ``"ceb"`` and ``"dib"``
            have the defaults of their pairs.
        max_rate: A budget in nats per row, in place of ``beta``.
        latent: The width of the code that ``transform`` returns. ``forget`` and ``"dib"`` set their own.
        epochs: The length of the fit; by default as many as make about 2,500 steps, from 5 to 80, though
            ``forget`` and ``"dib"`` set theirs. If this and ``max_rate`` are left out, and ``beta`` is too or
            is 0, a table of under 10,000 rows is then fitted again on all its rows, except under those two.
        validation: The share of rows that are held out to choose the epoch and to set the width of a
            regression's intervals. If that is under 10 rows, none is held out, except that a regression on 30
            rows or more holds out 10. Without held-out rows there are no intervals.
        device: Where to train, such as ``"cpu"`` or ``"cuda"``.
        random_state: A seed or a NumPy ``RandomState``, which decides the held-out rows and the fit.
        method: ``"vib"`` for a ``VIB``, ``"ceb"`` for a ``CEB``, which needs classes, or ``"dib"`` for a
            ``DistributedIB``, which has a code for each column.
        forget: The name or position of a column that the code is to forget, such as a site or a batch. Only
            ``fit`` reads its values. It needs ``method="vib"``."""
SHARED_ATTRIBUTES = """Attributes:
        pair_: The fitted pair, on the CPU in float64.
        history_: What ``ib.fit`` returned, with a row for each epoch.
        split_: A sentence that says which rows were held out, and why.
        left_out_: The id and constant columns that were not used, each with its reason."""


class _Bottleneck(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the classifier and the regressor share."""

    def __init__(
        self,
        beta: float | None = None,
        *,
        max_rate: float | None = None,
        latent: int = LATENT,
        epochs: int | None = None,
        validation: float = tabular.VALIDATION,
        device: str = "cpu",
        random_state: Any = None,
        method: str = "vib",
        forget: str | int | None = None,
    ) -> None:
        self.beta = beta
        self.max_rate = max_rate
        self.latent = latent
        self.epochs = epochs
        self.validation = validation
        self.device = device
        self.random_state = random_state
        self.method = method
        self.forget = forget

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def transform(self, X: Any) -> np.ndarray:
        """Turn rows into their codes, to plot or to use as features.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            The means of the code's posterior, [rows, latent].
        """
        x = self.prepare(X)
        return self.pair_.encode(x).numpy()

    def rates(self, X: Any) -> np.ndarray:
        """Return what each row's code costs, which is the KL of its posterior from the prior.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            An array of shape [rows], in nats.
        """
        x = self.prepare(X)
        return self.pair_.rates(x).numpy()

    def novelty(self, X: Any) -> np.ndarray:
        """Score how unlike the training rows each row is.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            An array of shape [rows], in nats. About 1 usual row in 100 scores over ``log(100)``.
        """
        x = self.prepare(X)
        return self.pair_.novelty(x).numpy()

    def feature_information(self, X: Any) -> pd.DataFrame:
        """Measure how much the fit keeps of each column. It needs ``method="dib"``.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            A row for each column that is used. What is kept of it lies between ``lower`` and ``upper``, in
            nats.
        """
        x = self.prepare(X)
        if not isinstance(self.pair_, DistributedIB):
            raise ValueError("only a code for each column tells them apart; fit with method='dib'")
        return self.pair_.feature_information(x)

    def prepare(self, X: Any) -> Matrix:
        """Turn rows into the numbers that ``pair_`` takes, for ``diagnose``, ``to_arviz`` and the plots.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            An array of shape [rows, features], in which one column of ``X`` may have become several features.
            It is sparse if the fitted rows were.
        """
        check_is_fitted(self)
        is_frame = isinstance(X, pd.DataFrame)
        is_named = is_frame and hasattr(self, "feature_names_in_")
        return self._columns.matrix(X if is_named else self._table(X, reset=False), from_array=not is_frame)

    def _names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", [f"x{place}" for place in range(self.n_features_in_)]))

    def _table(self, X: Any, reset: bool) -> Table:
        """Check ``X``, and return it as a sparse matrix or as a DataFrame with the fitted names."""
        checks.refuse_anndata("X", X)
        if sparse.issparse(X):
            return sparse.csr_array(validate_data(self, X, reset=reset, accept_sparse="csr"))
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if X.empty:
                raise ValueError(f"X is empty: its shape is {X.shape}")
            return X.set_axis(self._names(), axis=1)
        if not reset and self._fitted_to_frame:
            # The frame's own to_numpy() holds its words, dates and truth values as objects.
            cells = np.array(X, object) if isinstance(X, list) else X
            cells = validate_data(self, cells, reset=False, dtype=None, ensure_all_finite=False)
            return pd.DataFrame(cells, columns=self._names()).infer_objects()
        numbers = validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
        return pd.DataFrame(numbers, columns=self._names())

    def _fit(
        self,
        X: Any,
        y: np.ndarray,
        classes: int | None,
        weights: np.ndarray | None,
        groups: Any,
        ordered: bool | None,
    ) -> None:
        self._check_settings(classes)
        self._fitted_to_frame = isinstance(X, pd.DataFrame)
        table = self._table(X, reset=True)
        check_consistent_length(table, y)
        groups = None if groups is None else group_numbers(groups, len(y))
        if weights is not None:
            counted = np.flatnonzero(weights)
            table, y, weights = frames.rows_of(table, counted), y[counted], weights[counted]
            groups = None if groups is None else groups[counted]
        table, forgotten = self._without_forgotten(table)

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        train, held_out, is_series = self._split(table, y, classes, groups, ordered, seed)
        self._columns: FrameColumns | SparseColumns
        if isinstance(table, pd.DataFrame):
            self._columns = FrameColumns(table, train, piecewise=self.method != "dib")
            self.left_out_ = self._columns.features.left_out
        else:
            self._columns = SparseColumns(self._names())
            self.left_out_ = {}
        data = (self._columns.matrix(table), y, *forgotten)

        training, validation = (tuple(each[rows] for each in data) for rows in (train, held_out))

        def run(pair: TablePair, name: str, whole: bool, **changes: Any) -> pd.DataFrame:
            settings: dict[str, Any] = (
                tabular.table_settings(pair, len(train)) | self._given_settings() | changes
            )
            if weights is not None:
                settings["sample_weight"] = weights if whole else weights[train]
            if len(held_out) and not whole:
                settings["validation"] = validation
                settings["validation_weight"] = None if weights is None else weights[held_out]
            rows = data if whole else training
            history = fit(pair, rows, seed=seed, device=self.device, progress=False, **settings)
            if history.attrs["stopped"] == "interrupted":
                raise KeyboardInterrupt
            return history

        with seeded(torch.device("cpu"), seed):
            pair = self._built(data, classes, len(train))
            free = len(held_out) > 0 and self.epochs is None and not self.beta
            scored = validation if len(held_out) else training
            pair, self.history_, scores = tabular.fitted(pair, training, scored, run, free, is_series)
        self._scores = scores if len(held_out) else None
        # In float32, a row's result would depend in its last digits on the rows around it.
        self.pair_ = pair.cpu().double()
        self._n_features_out = self.pair_.encode(data[0][:1]).shape[1]

    def _check_settings(self, classes: int | None) -> None:
        checks.number("validation", self.validation, below=1)
        if self.beta is not None and self.max_rate is not None:
            raise ValueError("give beta or max_rate, not both")
        if self.method not in METHODS or (self.method == "ceb" and not classes):
            raise ValueError(f"method must be 'vib', 'dib' or, for classes, 'ceb', not {self.method!r}")
        if (self.forget is not None and self.method != "vib") or (self.method == "dib" and self.max_rate):
            raise ValueError("forget needs method='vib', and method='dib' takes no max_rate")

    def _given_settings(self) -> dict[str, float]:
        given = {"beta": self.beta, "epochs": self.epochs}
        return {name: value for name, value in given.items() if value is not None}

    def _without_forgotten(self, table: Table) -> tuple[Table, list[np.ndarray]]:
        """Return the other columns, and each row's value in any column to forget."""
        if self.forget is None:
            return table, []
        if not isinstance(table, pd.DataFrame):
            raise ValueError("forget needs a DataFrame or a dense array")
        if self.forget not in table and self.forget not in range(-table.shape[1], table.shape[1]):
            raise ValueError(f"forget={self.forget!r} is neither the name nor the position of a column")
        name = self.forget if self.forget in table else table.columns[self.forget]
        return table.drop(columns=name), [read_groups(table[name])]

    def _split(
        self, table: Table, y: np.ndarray, classes: int | None, groups: Any, ordered: bool | None, seed: int
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the rows to train on, any to validate on, and whether those are the end of a series."""
        needs_intervals = not classes and self.validation > 0 and len(y) >= LEAST_FOR_INTERVALS
        if self.validation * len(y) < LEAST_HELD_OUT and not needs_intervals:
            self.split_ = f"No rows were held out, since there would be fewer than {LEAST_HELD_OUT}."
            return np.arange(len(y)), np.arange(0), False
        split = split_rows(
            (frames.for_splitting(table), y),
            max(self.validation, LEAST_HELD_OUT / len(y)),
            groups=groups,
            ordered=ordered,
            classes=y if classes else None,
            seed=seed,
        )
        self.split_ = split.reason
        return np.sort(split.training.numpy()), np.sort(split.validation.numpy()), split.kind == "blocks"

    def _built(self, data: Arrays, classes: int | None, rows: int) -> TablePair:
        if self.method == "dib":
            checks.unused("under method='dib'", latent=self.latent != LATENT)
            return tabular.table_dib(self._columns.spans, classes)
        x, _, *forgotten = data
        groups = int(forgotten[0].max()) + 1 if forgotten else None
        latent = None if groups and self.latent == LATENT else self.latent
        conditional = self.method == "ceb"
        return tabular.table_vib(
            x.shape[1],
            classes,
            rows,
            self.max_rate,
            latent,
            groups,
            conditional,
            scaled=not sparse.issparse(x),
        )


class VIBClassifier(ClassifierMixin, _Bottleneck):
    __doc__ = f"""A scikit-learn classifier that predicts through an information bottleneck.

    It is a neural network with a noisy code in its middle, which keeps only what predicts the class. It takes
    a DataFrame as it is, with text, dates and blanks, and works in pipelines and searches. ``transform``
    returns the code, and ``novelty`` finds rows unlike those it was trained on.

    {SHARED_ARGUMENTS}
        class_weight: A dict of weights by label, or ``"balanced"``, which gives every class the same total
            weight, ``sample_weight`` included. It multiplies the rows' weights.

    {SHARED_ATTRIBUTES}
        classes_: The labels, in the order of ``predict_proba``'s columns.

    Example:
        >>> import pandas as pd
        >>> import pyro_ib as ib
        >>> table = pd.DataFrame({{"colour": ["red", "green"] * 60, "size": [1.5, 2.0, None] * 40}})
        >>> classifier = ib.VIBClassifier(epochs=8, random_state=0).fit(table, ["ripe", "unripe"] * 60)
        >>> classifier.predict(table[:2]).tolist()
        ['ripe', 'unripe']
    """

    def __init__(
        self,
        beta: float | None = None,
        *,
        max_rate: float | None = None,
        latent: int = LATENT,
        epochs: int | None = None,
        validation: float = tabular.VALIDATION,
        device: str = "cpu",
        random_state: Any = None,
        class_weight: Any = None,
        method: str = "vib",
        forget: str | int | None = None,
    ) -> None:
        super().__init__(
            beta,
            max_rate=max_rate,
            latent=latent,
            epochs=epochs,
            validation=validation,
            device=device,
            random_state=random_state,
            method=method,
            forget=forget,
        )
        self.class_weight = class_weight

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, ordered: bool | None = None
    ) -> Self:
        """Train a new pair on a table and its labels.

        Args:
            X: A DataFrame, an array or a SciPy sparse matrix, [rows, columns].
            y: A label of any type for each row, with at least 2 different ones.
            sample_weight: How many rows each row counts as, [rows]. A row of weight 0 takes no part.
            groups: A label for each row, such as its patient. A group is held out whole, or not at all.
                A column of ``X`` that holds these labels stays a feature, so drop it.
            ordered: Whether the rows are in time order, so that the last are held out. By default they are
                taken to be if they depend on their neighbours.

        Returns:
            The estimator itself.
        """
        require_one_order((X, y), ("X", "y"))
        y = validate_data(self, y=y)
        check_classification_targets(y)
        self.classes_, y = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; at least 2 are needed")
        weights = _weights(sample_weight, len(y))
        if self.class_weight is not None:
            weights = np.ones(len(y)) if weights is None else weights
            weights = weights * self._class_weights(y, weights)[y]
        self._fit(X, y, len(self.classes_), weights, groups, ordered)
        return self

    def _class_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight != "balanced":
            return compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_[y])
        totals = np.bincount(y, weights)
        return np.divide(totals.mean(), totals, out=np.zeros(len(totals)), where=totals > 0)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict each row's probability of each class.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            Probabilities, [rows, classes], in the order of ``classes_``.
        """
        x = self.prepare(X)
        return self.pair_.predict(x).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's likeliest class.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.

        Returns:
            Labels from ``classes_``, [rows].
        """
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class VIBRegressor(RegressorMixin, _Bottleneck):
    __doc__ = f"""A scikit-learn regressor that predicts through an information bottleneck.

    It is a neural network with a noisy code in its middle, which keeps only what predicts the target. It
    takes a DataFrame as it is, with text, dates and blanks, and works in pipelines and searches.
    ``predict_interval`` gives a range for each target, and ``transform`` returns the code.

    {SHARED_ARGUMENTS}

    {SHARED_ATTRIBUTES}

    Example:
        >>> import numpy as np
        >>> import pyro_ib as ib
        >>> x = np.random.default_rng(0).normal(size=(120, 3))
        >>> regressor = ib.VIBRegressor(epochs=5, random_state=0).fit(x, 2 * x[:, 0] + x[:, 1])
        >>> regressor.predict(x[:4]).shape, regressor.predict_interval(x[:4], level=0.9).shape
        ((4,), (4, 2))
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, ordered: bool | None = None
    ) -> Self:
        """Train a new pair on a table and one numeric target.

        Args:
            X: A DataFrame, an array or a SciPy sparse matrix, [rows, columns].
            y: A number for each row, in any unit.
            sample_weight: How many rows each row counts as, [rows]. A row of weight 0 takes no part, and
                other weights do not affect how the width of intervals is chosen.
            groups: A label for each row, such as its patient. A group is held out whole, or not at all.
                A column of ``X`` that holds these labels stays a feature, so drop it.
            ordered: Whether the rows are in time order, so that the last are held out. By default they are
                taken to be if they depend on their neighbours.

        Returns:
            The estimator itself.
        """
        require_one_order((X, y), ("X", "y"))
        y = validate_data(self, y=y, y_numeric=True).astype(float)
        weights = _weights(sample_weight, len(y))
        counted = y if weights is None else np.where(weights > 0, y, np.nan)
        refuse_wild_targets(torch.tensor(counted, device="cpu"))
        self._fit(X, y, None, weights, groups, ordered)
        return self

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict each row's target.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.
            return_std: Whether to return the model's own standard deviations too. Unlike the intervals of
                ``predict_interval``, they are not corrected by held-out errors.

        Returns:
            The predictive means, [rows], or a tuple of those and the standard deviations.
        """
        x = self.prepare(X)
        both = tabular.moments(self.pair_, x)
        return both if return_std else both[0]

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Predict a range for each row's target, as wide as the errors on the held-out rows call for.

        Args:
            X: A DataFrame or an array, [rows, columns], with the columns that ``fit`` saw.
            level: The share of new targets that should fall inside, between 0 and 1.

        Returns:
            The lower and the upper ends, [rows, 2].
        """
        x = self.prepare(X)
        if self._scores is None:
            raise ValueError(
                "intervals are sized by the errors on held-out rows, and none was held out; "
                f"fit to {LEAST_FOR_INTERVALS} rows or more, with validation above 0"
            )
        return tabular.intervals(self.pair_, x, self._scores, level)


def _weights(given: Any, rows: int) -> np.ndarray | None:
    return None if given is None else checks.weights("sample_weight", given, rows, "row").numpy()
