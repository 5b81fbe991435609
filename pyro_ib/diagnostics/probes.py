"""Scores for codes: few-label linear probes, retrieval, and probes for a group."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import Tensor

from pyro_ib.core.findings import Finding
from pyro_ib.utils import checks

FOLDS = 3


def linear_probe(
    codes: ArrayLike,
    labels: ArrayLike,
    test_codes: ArrayLike,
    test_labels: ArrayLike,
    labels_per_class: int | None = None,
    *,
    repeats: int = 20,
    seed: int = 0,
) -> pd.Series:
    """Score codes by how well a linear classifier reads labels from them, perhaps given very few labels.

    This is the usual test of codes that were learnt without labels, as by ``MIB`` or ``DGI``. A logistic
    regression is fitted to ``codes`` and scored on ``test_codes``. All of ``codes`` set one centre and one
    scale, which needs no label.

    Args:
        codes: The codes to fit on, [rows, width].
        labels: A class for each of those rows, with -1 for a row that is not to be used, or 0/1 labels of
            shape [rows, classes].
        test_codes: The codes to score on, [test rows, width].
        test_labels: Their labels, in the same form.
        labels_per_class: How many rows of each class to fit on, chosen at random. By default there is one
            fit, on all of them.
        repeats: With ``labels_per_class``, how many random choices to score.
        seed: Decides those choices.

    Returns:
        A score from 0 to 1 for each fit. It is the accuracy or, for 0/1 labels, the mean average precision.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> labels = torch.arange(100) % 2
        >>> codes = torch.rand(100, 4) + 3 * labels[:, None]
        >>> ib.linear_probe(codes[:60], labels[:60], codes[60:], labels[60:], 2, repeats=3).tolist()
        [1.0, 1.0, 1.0]
    """
    (x, y), (x_test, y_test) = _checked(("codes", codes, labels), ("test_codes", test_codes, test_labels))
    if labels_per_class is None:
        checks.unused("without labels_per_class", repeats=repeats != 20, seed=seed != 0)
    centre, scale = x.mean(0), np.sqrt(x.var(0).sum()) or 1.0
    scaling = FunctionTransformer(lambda rows: (rows - centre) / scale)
    regression = LogisticRegression(C=10, max_iter=1000)
    probe = make_pipeline(scaling, regression if y.ndim == 1 else OneVsRestClassifier(regression))
    members = y.T > 0 if y.ndim == 2 else y == np.unique(y[_known(y)])[:, None]
    choices = [np.flatnonzero(_known(y))]
    if labels_per_class is not None:
        wanted, fewest = checks.count("labels_per_class", labels_per_class), members.sum(1).min()
        if wanted > fewest:
            raise ValueError(f"labels_per_class is {wanted}, but the rarest class has {fewest} rows")
        stream = np.random.default_rng(seed)
        choices = [
            np.unique([stream.choice(np.flatnonzero(rows), wanted, replace=False) for rows in members])
            for _ in range(checks.count("repeats", repeats))
        ]
    x_test, y_test = x_test[_known(y_test)], y_test[_known(y_test)]
    if y.ndim == 1:
        return pd.Series(
            [probe.fit(x[rows], y[rows]).score(x_test, y_test) for rows in choices], name="accuracy"
        )
    seen = y_test.any(0)
    margins = (probe.fit(x[rows], y[rows]).predict_proba(x_test) for rows in choices)
    scores = [average_precision_score(y_test[:, seen], each[:, seen]) for each in margins]
    return pd.Series(scores, name="mean average precision")


def group_probe(codes: ArrayLike, groups: ArrayLike, *, seed: int = 0) -> pd.Series:
    """Test whether codes still reveal a group, such as a site or a batch, that they were meant to forget.

    Two classifiers try to recover each row's group from its code. Each is scored by cross-validation, so give
    rows that the encoder was not trained on. A score near ``chance`` says only that these probes failed; a
    stronger one, or one with more rows, may not.

    Args:
        codes: The codes, [rows, width].
        groups: Each row's group, [rows]. Groups of fewer than 3 rows are left out.
        seed: Decides the folds and the forest.

    Returns:
        A Series with the balanced accuracies ``linear`` (of a logistic regression) and ``trees`` (of a random
        forest), the score ``chance`` that guessing gets, and its standard error ``luck``.

    Example:
        >>> import torch
        >>> import pyro_ib as ib
        >>> site = torch.arange(120) % 2
        >>> leaky = torch.rand(120, 1) + 3 * site[:, None]
        >>> ib.group_probe(leaky, site).round(2).to_dict()
        {'linear': 1.0, 'trees': 1.0, 'chance': 0.5, 'luck': 0.05}
    """
    ((x, y),) = _checked(("codes", codes, groups))
    kinds, counts = np.unique(y, return_counts=True)
    kinds, counts = kinds[counts >= FOLDS], counts[counts >= FOLDS]
    if y.ndim != 1 or len(kinds) < 2:
        raise ValueError(f"the probe needs one group for each row, and two groups of at least {FOLDS} rows")
    kept = np.isin(y, kinds)
    x, y = x[kept], y[kept]
    chance = 1 / len(kinds)
    # Whitening brings out directions that the encoder has shrunk, and not emptied.
    x = np.linalg.svd(x - x.mean(0), full_matrices=False)[0] * len(x) ** 0.5
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=seed)
    probes = {
        "linear": LogisticRegression(max_iter=500, class_weight="balanced"),
        "trees": RandomForestClassifier(50, min_samples_leaf=10, class_weight="balanced", random_state=seed),
    }
    guesses = {name: cross_val_predict(probe, x, y, cv=folds) for name, probe in probes.items()}
    scores = {name: balanced_accuracy_score(y, each) for name, each in guesses.items()}
    standard_error = chance * np.sqrt((chance * (1 - chance) / counts).sum())
    return pd.Series({**scores, "chance": chance, "luck": standard_error})


def leak_finding(probed: pd.Series) -> Finding:
    """Return the check that probes do not find the group."""
    best = probed[["linear", "trees"]].max()
    message = (
        f"From the code's means, a linear probe recovers the group {probed['linear']:.1%} of the time and a "
        f"forest {probed['trees']:.1%}, where chance is {probed['chance']:.1%}. Other probes may do better."
    )
    leaks = best > probed["chance"] + 0.03 + 2 * probed["luck"]
    return Finding("group", best, message, "Raise forgetting, or give more rows." if leaks else None)


def retrieval_precision(
    queries: ArrayLike, query_labels: ArrayLike, gallery: ArrayLike, gallery_labels: ArrayLike
) -> float:
    """Score codes by how well a search among them finds rows of the same class.

    For each query the whole gallery is ranked by cosine similarity, after all codes are centred on the
    gallery's mean. A row is relevant if it has the query's label or, for 0/1 labels, one of them. Tied rows
    all take the last of their ranks, and queries with nothing relevant are left out.

    Args:
        queries: The codes to search with, [queries, width].
        query_labels: A class for each query, or 0/1 labels of shape [queries, classes].
        gallery: The codes to search among, [rows, width], such as those of another view.
        gallery_labels: Their labels, in the same form. A row of class -1 is never relevant.

    Returns:
        The mean average precision, which is 1 if the relevant rows always come first.

    Example:
        The query's two cats are ranked first and third, so the score is the mean of 1/1 and 2/3.

        >>> import pyro_ib as ib
        >>> gallery = [[1.0, 0.0], [0.0, 1.0], [0.0, -1.0], [-1.0, 0.0]]
        >>> round(ib.retrieval_precision([[1.0, 0.2]], ["cat"], gallery, ["cat", "dog", "cat", "dog"]), 3)
        0.833
    """
    (x, y), (found, found_y) = _checked(
        ("queries", queries, query_labels), ("gallery", gallery, gallery_labels)
    )
    asked, shown = (
        torch.nn.functional.normalize(torch.tensor(part - found.mean(0), device="cpu")) for part in (x, found)
    )
    precisions = []
    for rows in np.array_split(np.arange(len(x)), 1 + len(x) * len(found) // 4_000_000):
        same = y[rows] @ found_y.T > 0 if y.ndim == 2 else (y[rows, None] == found_y) & _known(found_y)
        distances, order = (-asked[rows] @ shown.T).round(decimals=12).sort(1)
        relevant = torch.tensor(same, device="cpu").gather(1, order).double()
        ranks = torch.searchsorted(distances, distances, right=True)
        at_rank = relevant.cumsum(1).gather(1, ranks - 1) / ranks
        precisions.append(((at_rank * relevant).sum(1) / relevant.sum(1))[relevant.any(1)])
    if not len(torch.cat(precisions)):
        raise ValueError("no query has a relevant row: the two sets of labels have nothing in common")
    return torch.cat(precisions).mean().item()


def _known(y: np.ndarray) -> np.ndarray:
    return np.ones(len(y), bool) if y.ndim == 2 else ~pd.isna(y) & (y.astype(object) != -1)


def _checked(*sets: tuple[str, object, object]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return named codes and their labels as arrays, all of one width and one form of label."""
    found: list[tuple[np.ndarray, np.ndarray]] = []
    for name, codes, labels in sets:
        x = checks.tensor(name, codes).detach().cpu().double().numpy()
        y = labels.cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        y = y[:, 0] if y.shape[1:] == (1,) else y
        if x.ndim != 2 or not len(x) or not np.isfinite(x).all():
            raise ValueError(
                f"{name} must be finite and of shape [rows, width]; its shape is {list(x.shape)}"
            )
        if y.ndim not in (1, 2) or len(y) != len(x):
            raise ValueError(f"{name} has {len(x)} rows, but its labels have shape {list(y.shape)}")
        if y.ndim == 2 and not np.isin(y, (0, 1)).all():
            raise ValueError(f"labels of shape {list(y.shape)} must be 0 or 1")
        if found and (x.shape[1], y.shape[1:]) != (found[0][0].shape[1], found[0][1].shape[1:]):
            raise ValueError(f"{name} and {sets[0][0]} differ in the width of their codes or of their labels")
        found.append((x, y.astype(float) if y.ndim == 2 else y))
    return found
