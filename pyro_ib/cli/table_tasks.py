"""``fit vib`` on one table, and ``fit mib`` on several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSSVD
from sklearn.preprocessing import normalize

from pyro_ib.cli.dependence import by_shuffling
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.options import Job
from pyro_ib.cli.task import SHOWN, Scores, Task, class_scores, logistic, number_scores, ridge, spread
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.mib import MIB
from pyro_ib.methods.vib import VIB
from pyro_ib.tables import fitting as tabular
from pyro_ib.tables.cells import Column
from pyro_ib.tables.edges import node_ids
from pyro_ib.tables.features import MOST_ENTRIES
from pyro_ib.tables.spelling import shown


class TableTask(Task):
    y: np.ndarray
    title, ramps = "Deep VIB", True
    task: str | None = None

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.sources = [source := Source(job, job.table)]
        self.set_aside(source)
        self.residuals: dict[Any, Any] = {}
        self.y, self.classes = source.labels(self.task or job.task)
        blank = int((self.y < 0 if self.classes else np.isnan(self.y)).sum())
        require_rows(len(source) - blank, "labelled rows")
        source.notices += [f"left out {blank:,} rows whose target is blank"] * (blank > 0)
        if len(source) * len(self.classes or ()) > MOST_ENTRIES:
            raise ValueError(f"the rows times the classes are over the limit of {MOST_ENTRIES:,}")
        self.divide(self.y)
        # The rows are laid out part by part, so that no part is a copy.
        parts = (self.train, self.held, self.test, self.shown_rows)
        x = source.learn(self.train, steps=self.ramps, order=np.concatenate(parts))
        blocks = np.split(x, np.cumsum([len(rows) for rows in parts[:-1]]))
        self.data, self.validation, self.tested, self.shown = zip(
            blocks, (self.y[r] for r in parts), strict=True
        )
        self.settings = tabular.table_settings(self.build(), len(self.train), job.early)
        self.baseline_name = "logistic regression" if self.classes else "ridge regression"
        kind = f"classification into {len(self.classes)} classes" if self.classes else "regression"
        self.summary = (
            f"Task: {kind} of {shown(source.target)}{' (--task overrides this)' * (not self.task)}, "
            f"from {len(source.features.columns)} columns; {self.sizes()}."
        )

    def set_aside(self, source: Source) -> None:
        """Keep a column out of the features."""

    def fitted(self, pair: Any, run: Callable[..., pd.DataFrame]) -> tuple[Any, pd.DataFrame]:
        job = self.job
        free = job.epochs is None and not job.beta and job.max_rate is None and not job.early
        found = tabular.fitted(pair, self.data, self.validation, run, free)
        self.residuals[found.pair] = found.scores
        return found.pair, found.history

    def _residuals(self, pair: VIB) -> list[float]:
        return self.residuals.get(pair) or tabular.residual_scores(pair, *self.validation[:2])

    def build(self, control: bool = False) -> VIB:
        budget = None if control else self.job.max_rate
        return tabular.table_vib(
            self.data[0].shape[1], len(self.classes) if self.classes else None, len(self.train), budget
        )

    def scores(self, pair: VIB) -> Scores:
        x, y = self.tested[:2]
        if self.classes:
            return class_scores(pair.predict(x).cpu().numpy(), y)
        low, high = tabular.intervals(pair, x, self._residuals(pair), 0.9).T
        return {
            **number_scores(tabular.moments(pair, x)[0], y),
            "coverage_90": float(np.mean((low <= y) & (y <= high))),
        }

    def baseline(self) -> Scores:
        (x, y), (new, truth) = map(spread, self.data[:2]), self.tested[:2]
        if self.classes:
            return class_scores(logistic(x, y, new, len(self.classes)), truth)
        return number_scores(ridge(x, y, new), truth)

    def dependence(self, pair: VIB) -> pd.Series:
        return by_shuffling(pair.encode, pair.guide, self.shown[0], self.sources[0].features.spans)

    def bounds(self, pair: VIB) -> Bounds:
        return pair.bounds(spread(self.tested[0]), spread(self.tested[1]))

    def saved(self, pair: VIB) -> dict[str, Any]:
        scores = None if self.classes else self._residuals(pair)
        return {**super().saved(pair), "interval_scores": scores}


class ConditionalTask(TableTask):
    title, task = "Conditional Entropy Bottleneck", "classification"

    def build(self, control: bool = False) -> VIB:
        budget, classes = None if control else self.job.max_rate, len(self.classes or ())
        return tabular.table_vib(self.data[0].shape[1], classes, len(self.train), budget, conditional=True)


class ViewsTask(Task):
    title, baseline_name = "Multi-view IB", "partial least squares"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        paths = job.view1, job.view2, *(job.more or [])
        self.sources = first, *others = [Source(job, path, optional=True, blank_rows=True) for path in paths]
        for name in filter(None, (job.target, *(job.drop or []), *(job.categorical or []))):
            if all(other.find(name) is None for other in others):
                first.table.column(name)
        self._drop_blank_rows()
        for other in others:
            if len(first) != len(other):
                raise ValueError(
                    f"the views must have as many rows as each other, not {len(first):,} and {len(other):,}"
                )
            if job.id is not None:
                self._align(first, other, job.id)
        require_rows(len(first), "rows")
        if job.target is not None:
            self.y, self.classes = next(each for each in self.sources if each.target).labels("classification")
        self.has = np.stack([self._has_cells(source) for source in self.sources])
        if lacking := int((~self.has).any(0).sum()):
            first.notices.append(f"{lacking:,} rows are blank in one view or more, and keep their partners")
        self.divide(np.zeros(len(first), int))
        self.views = [
            source.learn(self.train[has[self.train]])
            for source, has in zip(self.sources, self.has, strict=True)
        ]
        for other in others:
            self._require_one_order(first, other)
        gapped = [
            v if has.all() else np.where(has[:, None], v, np.nan)
            for v, has in zip(self.views, self.has, strict=True)
        ]
        self.shown_rows = self.shown_rows[self.has[:2, self.shown_rows].all(0)]
        if len(self.shown_rows) < 2:
            raise ValueError("too few rows have both of the first two views, on which the fit is scored")
        self.data, self.validation, self.tested, self.shown = (
            tuple(view[rows] for view in gapped)
            for rows in (self.train, self.held, self.test, self.shown_rows)
        )
        widths = " and ".join(str(len(source.features.columns)) for source in self.sources)
        count = "two" if len(paths) == 2 else len(paths)
        self.summary = f"Task: what {count} views of {widths} columns share; {self.sizes()}."

    def _drop_blank_rows(self) -> None:
        """A row that is blank in one view keeps its place, unless ids pair the rows or it is a spacer."""
        blanks = [source.table.cells.blank for source in self.sources]
        if self.job.id is None and len(set(map(len, blanks))) == 1:
            blanks = [np.all(blanks, 0)] * len(blanks)
        elif self.job.id is None and sum(blank.any() for blank in blanks) > 1:
            return
        for source, blank in zip(self.sources, blanks, strict=True):
            source.keep(np.flatnonzero(~blank))

    def _has_cells(self, source: Source) -> np.ndarray:
        """Return which rows have the view, ids and targets aside."""
        found, cells = np.full(len(source), self.job.early or not source.inputs.columns), source.inputs
        for name in cells.columns:
            if found.all():
                break
            index, texts = Column(cells[name]).indexed
            found |= (texts != "")[index]
        return found

    @staticmethod
    def _require_one_order(first: Source, second: Source) -> None:
        for name, reason in first.features.left_out.items():
            if reason == second.features.left_out.get(name) == "an id":
                ids = [source.table.cells[name].astype(str).to_numpy() for source in (first, second)]
                if (ids[0] != ids[1]).any() and set(ids[0]) == set(ids[1]):
                    raise ValueError(
                        f"the views list {name!r} in different orders; give --id to pair rows by it"
                    )

    @staticmethod
    def _align(first: Source, second: Source, column: str) -> None:
        wanted, found = (node_ids(source.table, source.table.column(column)) for source in (first, second))
        order = found.get_indexer(wanted)
        if (order < 0).any():
            raise ValueError(f"{second.table.name} has no row with the id {wanted[order.argmin()]!r}")
        second.keep(order)

    def build(self, control: bool = False) -> MIB:
        return MIB(*(view.shape[1] for view in self.views))

    def scores(self, pair: MIB) -> Scores:
        codes = [pair.encode(view, number).cpu().numpy() for number, view in enumerate(self.views[:2])]
        if len(self.views) == 2 and self.has.all():
            return self._scored(codes)
        gapped = tuple(
            np.where(has[:, None], view, np.nan) for view, has in zip(self.views, self.has, strict=True)
        )
        return self._scored(codes, pair.encode(gapped, None).cpu().numpy())

    def baseline(self) -> Scores:
        views, rows = self.views[:2], self.train[self.has[:2, self.train].all(0)][:20_000]
        width = min(16, len(rows), *(view.shape[1] for view in views))
        return self._scored(PLSSVD(width).fit(*(view[rows] for view in views)).transform(*views))

    def _scored(self, codes: Any, fused: Any = None) -> Scores:
        """A row's partner is ranked among the held-out rows of the other view. Guessing gives 0.5."""
        likeness = normalize(codes[0][self.shown_rows]) @ normalize(codes[1][self.shown_rows]).T
        ahead = (np.sign(likeness.diagonal()[:, None] - likeness).sum(1) / (len(likeness) - 1) + 1) / 2
        return {
            "matching_auc": float(ahead.mean()),
            **(self.probe(codes[0] if fused is None else fused) if self.classes else {}),
        }

    def dependence(self, pair: MIB) -> pd.Series:
        views = enumerate(zip(self.sources, pair.guide.encoders, self.views, strict=True))
        return pd.concat(
            by_shuffling(
                partial(pair.encode, view=view),
                encoder,
                x[self.test[self.has[view, self.test]][:SHOWN]],
                source.features.spans,
            ).add_prefix(f"{source.table.name}: ")
            for view, (source, encoder, x) in views
            if self.has[view, self.test].any()
        )

    def bounds(self, pair: MIB) -> Bounds:
        return pair.bounds(*self.tested)
