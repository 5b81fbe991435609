"""The commands. Each imports its work late, so that ``--help`` is quick."""

import gc
import inspect
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pyro_ib.cli import explain
from pyro_ib.cli.console import example, plain_errors, say, unwinding_on_sigterm
from pyro_ib.cli.options import Inspection
from pyro_ib.cli.signatures import merged, parameters_of, taking
from pyro_ib.cli.tasks import JOBS, job_class
from pyro_ib.version import __version__

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that fit or sweep wrote.")]


class Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        """Put ``fit`` and ``sweep`` first, as a user needs them."""
        return sorted(super().list_commands(ctx), key=lambda name: name not in ("fit", "sweep"))

    def main(self, *arguments: Any, **options: Any) -> Any:
        """A stream that has no β, such as a redirected one on Windows, gets an escape in its place."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        with unwinding_on_sigterm():
            return super().main(*arguments, **options)


app = typer.Typer(
    help="Information bottlenecks on your own tables, graphs and paired views.",
    cls=Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"pyro-ib {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Take the options that come before a command."""


def _add_training(command: str, about: str) -> None:
    """Add ``fit`` or ``sweep``, with a subcommand for each method."""
    group = typer.Typer(help=about, no_args_is_help=True, rich_markup_mode=None)
    for method in JOBS:
        _add_method(group, command, method)
    app.add_typer(group, name=command)


def _add_method(group: typer.Typer, command: str, method: str) -> None:
    kind = job_class(method)
    about = f"{inspect.getdoc(kind)}\n\n{example(f'{command} {method} {kind.example} --out run')}"

    @group.command(method, help=about, short_help=about.splitlines()[0])
    @taking(parameters_of(kind, command, kind.unused))
    def train(**given: Any) -> None:
        with plain_errors():
            job = kind(command=command, method=method, **given)
            from pyro_ib.cli import fitting

            fitting.run(job)


def _add_use(command: str, about: str) -> None:
    """Add ``predict`` or ``embed``. The run's method decides which of the options apply."""
    parameters = merged(parameters_of(job_class(method).use, command) for method in JOBS)
    defaults = {parameter.name: parameter.default for parameter in parameters}

    inputs = ("new.csv", "--nodes papers.csv --edges citations.csv")
    examples = example(*(f"{command} run {each} --out answers.csv" for each in inputs))

    @app.command(command, help=f"{about}\n\n{examples}")
    @taking(parameters)
    def use(folder: Folder, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value != defaults[name]}
        with plain_errors():
            from pyro_ib.cli import applying

            applying.run(command, folder, given)


_add_training("fit", "Fit a bottleneck to your files. It is scored on held-out rows, and gets a report.")
_add_training("sweep", "Fit at several β. The most compressed model that does as well as the best is kept.")
_add_use(
    "predict", "Predict the target of new rows. Each gets probabilities or a 90% interval, and its novelty."
)
_add_use("embed", "Write the code of each row or node.")


@app.command("inspect", epilog=example("inspect cars.csv --target mpg"))
@taking(parameters_of(Inspection, "inspect"))
def inspect_table(**given: Any) -> None:
    """Show what each column of a table would become, without training."""
    with plain_errors():
        options = Inspection(**given)
        from pyro_ib.cli import inspecting

        inspecting.run(options)


app.command(epilog=explain.EXAMPLES)(explain.explain)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("pyro-ib-demo"),
) -> None:
    """Fit a small bottleneck to handwritten digits. The model, its posterior and a picture are saved."""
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
