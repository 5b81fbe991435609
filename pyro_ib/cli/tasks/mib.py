"""``fit mib``, on two or more tables of the same items."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from sklearn.cross_decomposition import PLSSVD
from sklearn.metrics.pairwise import cosine_similarity

from pyro_ib.cli.console import say
from pyro_ib.cli.dependence import by_shuffling, dependence_section
from pyro_ib.cli.inputs import Source, require_rows
from pyro_ib.cli.layout import Layout
from pyro_ib.cli.page import Section
from pyro_ib.cli.scores import Scores
from pyro_ib.cli.splitting import SHOWN, divide
from pyro_ib.cli.tasks.base import Applier, Result, Saved, Task, code_table, with_ids
from pyro_ib.cli.tasks.mib_options import MIBJob, ViewUse
from pyro_ib.information.bounds import Bounds
from pyro_ib.methods.mib import MIB

BASELINE_ROWS = 20_000
BASELINE_WIDTH = 16


class ViewApplier(Applier[ViewUse, MIB]):
    def __init__(self, pair: MIB, saved: Saved) -> None:
        super().__init__(pair, saved)
        self.layouts = [Layout(**each) for each in saved["tables"]]
        for view, layout in enumerate(self.layouts):
            pair.encode(layout.blank_row(), view)

    def tables(self, use: ViewUse) -> Iterator[pd.DataFrame]:
        views = range(len(self.layouts))
        if use.view not in views:
            choices = " or ".join(f"{view} (VIEW{view + 1})" for view in views)
            raise ValueError(f"--view must be {choices}, not {use.view}")
        notices: list[str] = []
        for ids, x in self.layouts[use.view].rows(use, use.table, notices):
            yield with_ids(code_table(self.pair.encode(x, use.view).cpu().numpy()), ids)
        say(*notices)


def paired_sources(job: MIBJob) -> list[Source]:
    """Return the views, with the same item in each row."""
    sources = [Source(job, path, optional=True, blank_rows=True) for path in job.table_files()]
    first, *others = sources
    for name in job.named_columns():
        if all(other.find(name) is None for other in others):
            first.require(name)
    _drop_blank_rows(sources, by_id=job.id is not None)
    for other in others:
        if len(first) != len(other):
            raise ValueError(
                f"the views must have as many rows as each other, not {len(first):,} and {len(other):,}"
            )
        if job.id is not None:
            _align(first, other, job.id)
    require_rows(len(first), "rows")
    return sources


def _drop_blank_rows(sources: list[Source], by_id: bool) -> None:
    """A row that is blank in one view keeps its place, unless ids pair the rows or it is a spacer."""
    blanks = [source.blank_rows() for source in sources]
    if not by_id and len(set(map(len, blanks))) == 1:
        blanks = [np.all(blanks, 0)] * len(blanks)
    elif not by_id and sum(blank.any() for blank in blanks) > 1:
        return
    for source, blank in zip(sources, blanks, strict=True):
        source.keep(np.flatnonzero(~blank))


def _align(first: Source, second: Source, column: str) -> None:
    wanted = first.unique_ids(column)
    order = second.unique_ids(column).get_indexer(wanted)
    if (order < 0).any():
        raise ValueError(f"{second.name} has no row with the id {wanted[order.argmin()]!r}")
    second.keep(order)


def _require_one_order(first: Source, second: Source) -> None:
    for name in first.id_columns:
        if name in second.id_columns:
            ours, theirs = (source.column(name).astype(str).to_numpy() for source in (first, second))
            if (ours != theirs).any() and set(ours) == set(theirs):
                raise ValueError(f"the views list {name!r} in different orders; give --id to pair rows by it")


class MIBTask(Task[MIBJob, MIB]):
    title = "Multi-view IB"
    applier = ViewApplier
    score_names: ClassVar = {"matching_auc": "partner ranked above another row"}
    baseline_name = "partial least squares"

    def __init__(self, job: MIBJob) -> None:
        super().__init__(job)
        self.sources = paired_sources(job)
        first, *others = self.sources
        self.name, self.ids, self.id_name = first.name, first.names(), first.id
        if job.target is not None:
            self.y, self.classes = next(each for each in self.sources if each.target).labels("classification")
        self.parts = divide(job, np.zeros(len(first), int), self.item, sources=self.sources, compare=True)
        self.present = np.stack([source.filled_rows() for source in self.sources])
        """[views, rows]: whether the item has the view."""

        train = self.parts.train
        self.views = [
            source.learn(train[present[train]])
            for source, present in zip(self.sources, self.present, strict=True)
        ]
        for other in others:
            _require_one_order(first, other)
        self.shown_rows = self._with_two_views(self.parts.shown())
        if len(self.shown_rows) < 2:
            raise ValueError("too few rows have both of the first two views, on which the fit is scored")
        gapped = self._gapped()
        self.data, self.validation, self.tested, self.shown = (
            tuple(view[rows] for view in gapped) for rows in (*self.parts.named().values(), self.shown_rows)
        )

        self.notices = [notice for source in self.sources for notice in source.notices]
        if lacking := int((~self.present).any(0).sum()):
            self.notices.append(f"{lacking:,} rows are blank in one view or more, and keep their partners")
        widths = " and ".join(str(len(source.spans)) for source in self.sources)
        self.summary = (
            f"Task: what {len(self.views)} views of {widths} columns share; {self.parts.sizes(self.item)}."
        )

    def _with_two_views(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.present[:2, rows].all(0)]

    def _gapped(self) -> tuple[np.ndarray, ...]:
        """Return the views, with NaN in the rows of the items that lack them."""
        return tuple(
            view if present.all() else np.where(present[:, None], view, np.nan)
            for view, present in zip(self.views, self.present, strict=True)
        )

    def build(self, control: bool = False) -> MIB:
        return MIB(*(view.shape[1] for view in self.views))

    def scores(self, pair: MIB) -> Scores:
        codes = [pair.encode(x, view).cpu().numpy() for view, x in enumerate(self.views[:2])]
        if len(self.views) == 2 and self.present.all():
            return self._scored(codes, probed=codes[0])
        return self._scored(codes, probed=pair.encode(self._gapped(), None).cpu().numpy())

    def baseline(self) -> Scores:
        views = self.views[:2]
        rows = self._with_two_views(self.parts.train)[:BASELINE_ROWS]
        width = min(BASELINE_WIDTH, len(rows), *(view.shape[1] for view in views))
        codes = PLSSVD(width).fit(*(view[rows] for view in views)).transform(*views)
        return self._scored(codes, probed=codes[0])

    def _scored(self, codes: Sequence[np.ndarray], probed: np.ndarray) -> Scores:
        """A row's partner is ranked among the held-out rows of the other view. Guessing gives 0.5."""
        similarity = cosine_similarity(codes[0][self.shown_rows], codes[1][self.shown_rows])
        wins = np.sign(similarity.diagonal()[:, None] - similarity).sum(1) / (len(similarity) - 1)
        scores = {"matching_auc": float((wins.mean() + 1) / 2)}
        return scores | self.probe(probed) if self.classes else scores

    def bounds(self, pair: MIB) -> Bounds:
        return pair.measure(self.tested)

    def saved(self, pair: MIB) -> Saved:
        return super().saved(pair) | {"tables": [source.layout() for source in self.sources]}

    def sections(self, result: Result[MIB]) -> list[Section]:
        shares = []
        for view, source in enumerate(self.sources):
            rows = self.parts.test[self.present[view, self.parts.test]][:SHOWN]
            if len(rows):
                encode = partial(result.pair.encode, view=view)
                shares.append(
                    by_shuffling(encode, self.views[view][rows], source.spans).add_prefix(f"{source.name}: ")
                )
        return [dependence_section(pd.concat(shares))]
