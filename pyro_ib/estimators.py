"""Deep VIB as scikit-learn estimators, which take arrays or DataFrames with any kind of column."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pyro_ib import checks
from pyro_ib.data.features import Features
from pyro_ib.data.targets import read_groups, split, strata_of
from pyro_ib.inference.fit import fit
from pyro_ib.methods import tabular
from pyro_ib.rng import seeded

LEAST_HELD_OUT = 10
METHODS = ("vib", "ceb", "dib")


class _Bottleneck(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Text, dates and blanks are prepared as on the command line.

    Args:
        beta: By default 0.01, or for a regression on under 10,000 rows up to 0.1.
        max_rate: A budget in nats per row, in place of ``beta``.
        latent: The width of the code that ``transform`` returns. ``forget`` and ``"dib"`` set their own.
        epochs: By default, as many as make about 2,500 steps, from 5 to 80. If this is left out and
            ``beta`` is too, or is 0, a table of under 10,000 rows is fitted again on all its rows.
        validation: The share of rows that choose the epoch and set the width of intervals. If that is
            under 10 rows, none is held out, and intervals are too narrow.
        device: Where to train.
        random_state: Decides the held-out rows and the fit.
        method: ``"vib"``, ``"ceb"`` for classes, or ``"dib"`` for a code for each column.
        forget: The name or position of a column that the code is to forget. Only ``fit`` reads it.

    Attributes:
        pair_: The fitted pair, on the CPU in float64.
        history_: What ``fit`` returned for it.
        left_out_: The id and constant columns, each with its reason.
    """

    def __init__(
        self,
        beta: float | None = None,
        *,
        max_rate: float | None = None,
        latent: int = 16,
        epochs: int | None = None,
        validation: float = tabular.VALIDATION,
        device: str = "cpu",
        random_state: Any = None,
        method: str = "vib",
        forget: str | int | None = None,
    ) -> None:
        self.method, self.forget = method, forget
        self.beta, self.max_rate, self.latent, self.epochs = beta, max_rate, latent, epochs
        self.validation, self.device, self.random_state = validation, device, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def transform(self, X: Any) -> np.ndarray:
        """Return the posterior means of the code, [rows, latent]."""
        x = self.prepare(X)
        return self.pair_.encode(x).numpy()

    def rates(self, X: Any) -> np.ndarray:
        """Return what each row's code costs, in nats."""
        x = self.prepare(X)
        return self.pair_.rates(x).numpy()

    def novelty(self, X: Any) -> np.ndarray:
        """Return how unlike the training rows each row is. 1 usual row in 100 passes ``log(100)``."""
        x = self.prepare(X)
        return self.pair_.novelty(x).numpy()

    def feature_information(self, X: Any) -> pd.DataFrame:
        """Return a bracket on the nats that are kept of each column. It needs ``method="dib"``."""
        x = self.prepare(X)
        if not hasattr(self.pair_, "feature_information"):
            raise ValueError("only a code for each column tells them apart; fit with method='dib'")
        return self.pair_.feature_information(x)

    def prepare(self, X: Any) -> np.ndarray:
        """Return rows as ``pair_`` takes them, for ``diagnose``, ``to_arviz`` and the plots."""
        check_is_fitted(self)
        named = isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_")
        x = self._features(X if named else self._frame(X, reset=False))
        return x if x.shape[1] else np.zeros((len(x), 1))

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if X.empty:
                raise ValueError(f"X is empty: its shape is {X.shape}")
        else:
            X = pd.DataFrame(
                validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan")
            )
        return X.set_axis(getattr(self, "feature_names_in_", [f"x{i}" for i in range(X.shape[1])]), axis=1)

    def _fit(self, X: Any, y: np.ndarray, classes: int | None, weights: Any) -> None:
        """Rows of weight 0 take no part."""
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y)
        if weights is not None:
            frame, y, weights = frame[weights > 0], y[weights > 0], weights[weights > 0]
        frame, groups = self._settled(frame, classes)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        train, held_out = split(strata_of(y), checks.number("validation", self.validation, below=1), seed)
        if few := len(held_out) < LEAST_HELD_OUT:
            train = held_out = np.arange(len(y))
        notices: list[str] = []
        self._features = Features.learn(frame, train, steps=self.method != "dib", notices=notices)
        for notice in [each for each in notices if each not in self._features.notices()]:
            warnings.warn(notice, stacklevel=3)
        self.left_out_ = self._features.left_out
        data = self._features(frame) if self._features.width else np.zeros((len(y), 1)), y, *groups
        parts = [tuple(each[rows] for each in data) for rows in (train, held_out)]
        given: dict[str, Any] = {"beta": self.beta, "epochs": self.epochs}
        given = {name: value for name, value in given.items() if value is not None}

        def run(pair: Any, name: str, whole: bool, **changes: Any) -> pd.DataFrame:
            settings = tabular.table_settings(pair, len(train)) | given | changes
            alone = whole or few
            if weights is not None:
                settings["sample_weight"] = weights if whole else weights[train]
                settings["validation_weight"] = None if alone else weights[held_out]
            rows, validation = data if whole else parts[0], None if alone else parts[1]
            history = fit(
                pair, rows, validation=validation, seed=seed, device=self.device, progress=False, **settings
            )
            if history.attrs["stopped"] == "interrupted":
                raise KeyboardInterrupt
            return history

        with seeded(torch.device("cpu"), seed):
            pair = self._built(data, classes, len(train))
            free = not few and self.epochs is None and not self.beta
            pair, self.history_, self._scores = tabular.fitted(pair, parts[0], parts[1], run, free)
        # In float32, a row's result would depend in its last digits on the rows around it.
        self.pair_ = pair.cpu().double()
        self._n_features_out = self.pair_.encode(data[0][:1]).shape[1]

    def _settled(self, frame: pd.DataFrame, classes: int | None) -> tuple[pd.DataFrame, list[np.ndarray]]:
        """Check the settings, and return the features apart from any column to forget."""
        if self.beta is not None and self.max_rate is not None:
            raise ValueError("give beta or max_rate, not both")
        if self.method not in METHODS or (self.method == "ceb" and not classes):
            raise ValueError(f"method must be 'vib', 'dib' or, for classes, 'ceb', not {self.method!r}")
        if (self.forget is not None and self.method != "vib") or (self.method == "dib" and self.max_rate):
            raise ValueError("forget needs method='vib', and method='dib' takes no max_rate")
        if self.forget is None:
            return frame, []
        if self.forget not in frame and self.forget not in range(-frame.shape[1], frame.shape[1]):
            raise ValueError(f"forget={self.forget!r} is neither the name nor the position of a column")
        name = self.forget if self.forget in frame else frame.columns[self.forget]
        return frame.drop(columns=name), [read_groups(frame[name])]

    def _built(self, data: tuple[np.ndarray, ...], classes: int | None, rows: int) -> Any:
        if self.method == "dib":
            checks.unused("under method='dib'", latent=self.latent != 16)
            return tabular.table_dib(self._features.spans or {"": slice(0, 1)}, classes)
        groups = int(data[2].max()) + 1 if data[2:] else None
        latent = None if groups and self.latent == 16 else self.latent
        return tabular.table_vib(
            data[0].shape[1], classes, rows, self.max_rate, latent, groups, self.method == "ceb"
        )


class VIBClassifier(ClassifierMixin, _Bottleneck):
    __doc__ = f"""A classifier with a Gaussian bottleneck. {_Bottleneck.__doc__}
    ``class_weight`` is a dict by label, or ``"balanced"``, and multiplies the rows' weights.
    """

    def __init__(
        self,
        beta: float | None = None,
        *,
        max_rate: float | None = None,
        latent: int = 16,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of any type. A row counts as ``sample_weight`` rows."""
        y = validate_data(self, y=y)
        check_classification_targets(y)
        weights = _weights(sample_weight, len(y))
        if self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, y) * (1 if weights is None else weights)
        self.classes_, y = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; at least 2 are needed")
        self._fit(X, y, len(self.classes_), weights)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities in the order of ``classes_``."""
        x = self.prepare(X)
        return self.pair_.predict(x).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class VIBRegressor(RegressorMixin, _Bottleneck):
    __doc__ = f"A regressor with a Gaussian bottleneck. {_Bottleneck.__doc__}"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to one numeric target. A row counts as ``sample_weight`` rows, though not in the intervals."""
        y = validate_data(self, y=y, y_numeric=True).astype(float)
        self._fit(X, y, None, _weights(sample_weight, len(y)))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive means and, if asked, the model's own deviations."""
        x = self.prepare(X)
        both = tabular.moments(self.pair_, x)
        return both if return_std else both[0]

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Return lower and upper ends, [rows, 2], that hold about ``level`` of new targets."""
        x = self.prepare(X)
        return tabular.intervals(self.pair_, x, self._scores or [], level)


def _weights(given: Any, rows: int) -> np.ndarray | None:
    return None if given is None else checks.weights("sample_weight", given, rows, "row").numpy()
