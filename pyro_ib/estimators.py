"""Deep VIB as scikit-learn estimators, which take arrays or DataFrames with any kind of column."""

from typing import Any, Self

import numpy as np
import pandas as pd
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
from pyro_ib.data.targets import split, strata_of
from pyro_ib.inference.fit import fit
from pyro_ib.methods import tabular

LEAST_HELD_OUT = 10


class _Bottleneck(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Text, dates and blanks are prepared as on the command line.

    Args:
        beta: By default 0.01, or for a regression on under 10,000 rows up to 0.1.
        max_rate: A budget in nats per row, in place of ``beta``.
        latent: The width of the code that ``transform`` returns.
        epochs: By default, as many as make about 2,500 steps, from 5 to 80.
        validation: The share of rows that choose the epoch and set the width of intervals. If that is
            under 10 rows, none is held out, and intervals are too narrow.
        device: Where to train.
        random_state: Decides the held-out rows and the fit.

    Attributes:
        pair_: The fitted ``VIB``, on the CPU in float64.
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
    ) -> None:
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

    def _fit(self, X: Any, y: np.ndarray, classes: int | None, weights: Any) -> tuple[np.ndarray, np.ndarray]:
        """Fit, and return the held-out rows. Rows of weight 0 take no part."""
        frame = self._frame(X, reset=True)
        check_consistent_length(frame, y)
        if weights is not None:
            frame, y, weights = frame[weights > 0], y[weights > 0], weights[weights > 0]
        if self.beta is not None and self.max_rate is not None:
            raise ValueError("give beta or max_rate, not both")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        train, held_out = split(strata_of(y), checks.number("validation", self.validation, below=1), seed)
        if few := len(held_out) < LEAST_HELD_OUT:
            train = held_out = np.arange(len(y))
        self._features = Features.learn(frame, train, steps=True)
        self.left_out_, self._n_features_out = self._features.left_out, self.latent
        x = self._features(frame) if self._features.width else np.zeros((len(y), 1))
        pair = tabular.table_vib(x.shape[1], classes, len(train), self.max_rate, self.latent)
        given: dict[str, Any] = {
            "beta": self.beta,
            "epochs": self.epochs,
            "device": self.device,
            "seed": seed,
        }
        settings = tabular.table_settings(pair, len(train)) | {
            k: v for k, v in given.items() if v is not None
        }
        validation = None if few else (x[held_out], y[held_out])
        if weights is not None:
            settings |= {
                "sample_weight": weights[train],
                "validation_weight": None if few else weights[held_out],
            }
        self.history_ = fit(pair, (x[train], y[train]), validation=validation, progress=False, **settings)
        if self.history_.attrs["stopped"] == "interrupted":
            raise KeyboardInterrupt
        # In float32, a row's result would depend in its last digits on the rows around it.
        self.pair_ = pair.cpu().double()
        return x[held_out], y[held_out]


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
    ) -> None:
        super().__init__(
            beta,
            max_rate=max_rate,
            latent=latent,
            epochs=epochs,
            validation=validation,
            device=device,
            random_state=random_state,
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
        held_out = self._fit(X, y, None, _weights(sample_weight, len(y)))
        self._scores = tabular.residual_scores(self.pair_, *held_out)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive means and, if asked, the model's own deviations."""
        x = self.prepare(X)
        both = tabular.moments(self.pair_, x)
        return both if return_std else both[0]

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Return lower and upper ends, [rows, 2], that hold about ``level`` of new targets."""
        x = self.prepare(X)
        return tabular.intervals(self.pair_, x, self._scores, level)


def _weights(given: Any, rows: int) -> np.ndarray | None:
    return None if given is None else checks.weights("sample_weight", given, rows, "row").numpy()
