"""``pyro-ib explain``: its options. The work, with its slow imports, is in ``explaining``."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pyro_ib.cli.console import example, plain_errors

EXAMPLES = example(
    "explain microsoft/resnet-50 cat.jpg dog.jpg --out pets",
    "explain distilbert/distilbert-base-uncased-finetuned-sst-2-english reviews.txt --out reviews",
)


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    model: str
    inputs: list[Path]
    out: Path
    reference: list[Path]
    layer: str | None
    target: str | None
    beta: float | None
    device: str
    seed: int


def explain(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A Hugging Face classifier, by name or folder, in safetensors."),
    ],
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...", help="Photos, folders of photos, or files with a text on each line."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the report and the maps.")],
    reference: Annotated[
        list[Path] | None,
        typer.Option(help="Usual inputs, which set the prior. Repeatable. By default the inputs themselves."),
    ] = None,
    layer: Annotated[str | None, typer.Option(help="The name of the layer to mask.")] = None,
    target: Annotated[
        str | None,
        typer.Option(help="The class to explain, by name or number. By default the predicted one."),
    ] = None,
    beta: Annotated[float | None, typer.Option(help="The price of a nat. A higher one keeps less.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, or auto.")] = "auto",
    seed: Annotated[int, typer.Option(help="Decides the noise.")] = 0,
) -> None:
    """Show how many bits of each pixel or word a pretrained classifier needs for its answer."""
    with plain_errors():
        if not (find_spec("transformers") and find_spec("PIL")):
            raise ValueError("explain needs an extra: pip install 'pyro-ib[transformers]'")
        from pyro_ib.cli import explaining

        explaining.run(Request(model, inputs, out, reference or [], layer, target, beta, device, seed))
