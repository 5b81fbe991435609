"""The commands and their options. Each imports its work late, so that ``--help`` is quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Information bottlenecks as Pyro model/guide pairs."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("pyro-ib-demo"),
) -> None:
    """Fit a Deep VIB to handwritten digits; save the model, its posterior and a picture."""
    from pyro_ib.cli.demo import run

    try:
        run(out)
    except OSError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
