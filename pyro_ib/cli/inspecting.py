"""``inspect``: what each column of a table would become."""

import numpy as np

from pyro_ib.cli.console import say
from pyro_ib.cli.inputs import Source
from pyro_ib.cli.options import Inspection
from pyro_ib.tables.columns import Column
from pyro_ib.tables.encoders import CategoryEncoder, TextEncoder
from pyro_ib.tables.features import Feature
from pyro_ib.tables.spelling import printable, shown

SEPARATORS = {"\t": "tabs", " ": "spaces"}


def run(job: Inspection) -> None:
    source = Source(job, job.table)
    table = source.table
    rows = dict.fromkeys(table.columns, ("left out", "", ""))
    if source.id is not None:
        rows[source.id] = ("id", "", "")
    if source.target is not None:
        y, classes = source.labels(job.task)
        about = f"{len(classes)} classes: {shown(*classes)}" if classes else f"regression, {_range(y)}"
        rows[source.target] = ("target", "", about)
    elif job.task:
        raise ValueError("--task needs --target")
    source.settle(np.arange(len(source)), steps=True)
    rows |= {name: ("left out", "", f"as {reason}") for name, reason in source.features.left_out.items()}
    for name, feature in source.features.columns.items():
        column = Column(source.column(name), source.style)
        rows[name] = (feature.format.kind, str(feature.encoder.width), _about(column, feature))

    separator = SEPARATORS.get(table.separator, repr(table.separator))
    parted = f", parted by {separator}" if table.separator else ""
    say(f"{table.name}: {len(source):,} rows and {len(table.columns):,} columns{parted}.", "")
    lines = [("column", "becomes", "features", ""), *((printable(name), *row) for name, row in rows.items())]
    width = max(len(line[0]) for line in lines)
    say(*(f"{name:{width}}  {kind:8}  {count:>8}  {about}".rstrip() for name, kind, count, about in lines))
    if source.notices:
        say("", *(f"Note: {notice}" for notice in source.notices))


def _about(column: Column, feature: Feature) -> str:
    if isinstance(feature.encoder, CategoryEncoder):
        return shown(*feature.encoder.levels, *feature.encoder.hashed)
    if isinstance(feature.encoder, TextEncoder):
        return shown(*feature.encoder.words)
    values = column.read(feature.format)
    if feature.format.kind == "number":
        return _range(values)
    if feature.format.kind == "duration":
        return f"in seconds, {_range(values)}"
    ends = (np.datetime64(round(end(values) * 86400), "s") for end in (np.nanmin, np.nanmax))
    texts = (str(end).removesuffix("T00:00:00").removeprefix("1970-01-01T").replace("T", " ") for end in ends)
    return " to ".join(texts) + _blanks(values)


def _range(values: np.ndarray) -> str:
    return f"{np.nanmin(values):.12g} to {np.nanmax(values):.12g}{_blanks(values)}"


def _blanks(values: np.ndarray) -> str:
    blank = int(np.isnan(values).sum())
    return f", {blank:,} blank" if blank else ""
