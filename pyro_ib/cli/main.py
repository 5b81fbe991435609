"""The commands and their options. Each imports its work late, so that ``--help`` is quick."""

import gc
import inspect
import io
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pyro_ib.cli.options import READING, Job


class Command(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """A stream that has no β, such as a redirected one on Windows, gets an escape in its place."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)


PLAIN: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}
app = typer.Typer(
    help="Information bottlenecks on your own tables, graphs and paired views.",
    cls=Command,
    add_completion=False,
    pretty_exceptions_enable=False,
    **PLAIN,
)
GROUPS = {
    "fit": "Fit a bottleneck to your files, score it on held-out rows, and write a report.",
    "sweep": "Fit at several β, and keep the most compressed model that does as well as the best.",
}
SHARED = ("id", "drop", "categorical", "seed", "device", "epochs", "test_share", "resume", *READING)
GRAPH = ("nodes", "edges", "target", "out")
METHODS = {
    "vib": (
        "Deep VIB: predict one column of a table from the others.",
        ("table", "target", "out", "task", "forget"),
    ),
    "ceb": ("Conditional Entropy Bottleneck: predict a table's classes.", ("table", "target", "out")),
    "dib": (
        "Distributed IB: which columns carry the information, in bits.",
        ("table", "target", "out", "task"),
    ),
    "subgraph": (
        "Subgraph IB: predict molecules or other small graphs, and say which parts decided.",
        ("table", "smiles", "target", "also", "out", "task", "split"),
    ),
    "gib-bern": (
        "Graph IB with a coin for each edge: label the nodes whose label is blank.",
        (*GRAPH, "task", "directed"),
    ),
    "gib-cat": (
        "Graph IB with categorical neighbours: label the nodes whose label is blank.",
        (*GRAPH, "task", "directed"),
    ),
    "dgi": (
        "Deep Graph Infomax: embed a graph's nodes. A target only scores the result.",
        (*GRAPH, "directed"),
    ),
    "mib": (
        "Multi-view IB: embed what two or more tables share. A target only scores the result.",
        ("view1", "view2", "more", "target", "out"),
    ),
}


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one line for bad input, and print warnings without their source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (OSError, ValueError, FloatingPointError, MemoryError) as error:
            typer.echo(f"error: {' '.join(str(error).splitlines()) or 'out of memory'}", err=True)
            raise typer.Exit(1) from error


def _taking(*names: str, required: Collection[str] = ()) -> Callable[[Any], Any]:
    """Give a command these of ``Job``'s fields, in place of its ``**given``."""

    def decorate(run: Any) -> Any:
        fields, own = inspect.signature(Job).parameters, list(inspect.signature(run).parameters.values())[:-1]
        chosen = [fields[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in names]
        chosen = own + [
            each.replace(default=each.empty) if each.name in required else each for each in chosen
        ]
        run.__signature__ = inspect.Signature(chosen)
        run.__annotations__ = {each.name: each.annotation for each in chosen}
        return run

    return decorate


def _add(group: typer.Typer, command: str, method: str) -> None:
    def run(**given: Any) -> None:
        with plain_errors():
            job = Job(command, method, **given).checked()
            from pyro_ib.cli import fitting

            fitting.run(job)

    about, own = METHODS[method]
    budgeted = method in ("vib", "ceb", "gib-bern", "gib-cat")
    shared = [name for name in SHARED if method != "subgraph" or name not in ("drop", "categorical", "dates")]
    weights = ("betas", "seeds", "jobs") if command == "sweep" else ("beta", "max_rate")[: 1 + budgeted]
    required = {"table", "view1", "view2", "nodes", "edges", "out"} | (
        {"target"} if budgeted or method == "dib" else set()
    )
    group.command(method, help=about)(_taking(*own, *weights, *shared, required=required)(run))


for _command, _about in GROUPS.items():
    app.add_typer(_group := typer.Typer(help=_about, **PLAIN), name=_command)
    for _method in METHODS:
        _add(_group, _command, _method)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that fit or sweep wrote.")]
Output = Annotated[Path, typer.Option(help="The CSV file to write, with a row for each input row.")]
View = Annotated[int, typer.Option(help="For MIB: 0 for rows like VIEW1's, 1 for VIEW2's, and so on.")]
APPLYING = ("table", "nodes", "edges", "smiles", "device", *READING)


@app.command()
@_taking(*APPLYING, "atoms")
def predict(folder: Folder, out: Output, **given: Any) -> None:
    """Predict the target for new rows or nodes, with probabilities or 90% intervals, and flag novel rows."""
    _apply("predict", folder, out=out, **given)


@app.command()
@_taking(*APPLYING)
def embed(folder: Folder, out: Output, view: View = 0, **given: Any) -> None:
    """Write the code of each row or node."""
    _apply("embed", folder, view, out=out, **given)


@app.command("inspect")
@_taking("table", "target", "task", "id", "drop", "categorical", *READING, required=["table"])
def inspect_table(**given: Any) -> None:
    """Show what each column of a table would become, without training."""
    with plain_errors():
        job = Job("inspect", "", **given).checked()
        from pyro_ib.cli import inspecting

        inspecting.run(job)


def _apply(command: str, folder: Path, view: int = 0, **given: Any) -> None:
    with plain_errors():
        job = Job(command, "", **given).checked()
        from pyro_ib.cli import applying

        applying.run(job, folder, view)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("pyro-ib-demo"),
) -> None:
    """Fit a Deep VIB to handwritten digits; save the model, its posterior and a picture."""
    from pyro_ib.cli.demo import run

    with plain_errors():
        run(out)


def main() -> None:
    """Run the command. Imports make a million lasting objects, which the collector need not keep walking."""
    gc.set_threshold(100_000)
    try:
        app()
    finally:
        gc.freeze()
