"""What the command prints, and how it ends."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer


def say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one line for bad input or a missing extra, and print warnings without their source."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (OSError, ValueError, FloatingPointError, MemoryError, ModuleNotFoundError) as error:
            typer.echo(f"error: {' '.join(str(error).splitlines()) or 'out of memory'}", err=True)
            raise typer.Exit(1) from error


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Exit on SIGTERM by an exception, which stops workers and removes partly written files on its way."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def example(*commands: str) -> str:
    """Return the end of a command's help. Click leaves the lines after a backspace as they are."""
    return "\b\nExample:\n" + "\n".join(f"  pyro-ib {command}" for command in commands)
