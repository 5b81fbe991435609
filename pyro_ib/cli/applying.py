"""``predict`` and ``embed``: a finished run's model on new files."""

from collections.abc import Iterable, Iterator
from inspect import Parameter
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from pyro_ib.cli import folder
from pyro_ib.cli.console import say
from pyro_ib.cli.options import Use
from pyro_ib.cli.signatures import is_required, parameters_of
from pyro_ib.cli.table_options import flag
from pyro_ib.cli.tasks import JOBS, job_class
from pyro_ib.cli.tasks.base import Applier
from pyro_ib.storage.saving import load


def run(command: str, run_folder: Path, given: dict[str, Any]) -> None:
    """Write the answers of the run in a folder. ``given`` holds the options that the user set."""
    folder.require_new(given["out"])
    saved = folder.read_preprocessing(run_folder)
    method = saved.get("method")
    if not isinstance(method, str) or method not in JOBS:
        raise ValueError(f"{run_folder / folder.PREPROCESSING} is damaged (its method is {method!r})")
    pair = load(run_folder, given.get("device", Use.device))
    if command == "predict" and not pair.predicts:
        raise ValueError(f"a {method} model predicts no target; use embed")
    use = _use(command, method, given)
    kind: type[Applier] = resolve_name(job_class(method).task_class).applier
    with folder.naming_damage(run_folder / folder.PREPROCESSING):
        applier = kind(pair, saved)

    use.out.parent.mkdir(parents=True, exist_ok=True)
    novel: list[int] = []
    rows = folder.stream_csv(use.out, _counting_novel(applier.tables(use), novel))
    say(f"Wrote {rows:,} rows to {use.out}.")
    if sum(novel):
        say(f"{sum(novel):,} are marked as novel, unlike the rows trained on; about 1 in 100 is by chance.")


def _use(command: str, method: str, given: dict[str, Any]) -> Use:
    """Return the method's options, having refused those of other methods."""
    kind = job_class(method).use
    parameters: dict[str, Parameter] = {each.name: each for each in parameters_of(kind, command)}
    foreign = ["a TABLE" if name == "table" else flag(name) for name in given if name not in parameters]
    if foreign:
        raise ValueError(f"a {method} model takes {kind.takes}, and not {' or '.join(foreign)}")
    if any(is_required(parameter) and name not in given for name, parameter in parameters.items()):
        raise ValueError(f"a {method} model takes {kind.takes}")
    return kind(command=command, **given)


def _counting_novel(tables: Iterable[pd.DataFrame], counts: list[int]) -> Iterator[pd.DataFrame]:
    for table in tables:
        if "novel" in table:
            counts.append(int(table["novel"].eq(True).sum()))
        yield table
