"""Run notebooks and store their outputs, which the manual shows.

    python notebooks/store.py --data FOLDER [NOTEBOOK ...]

A notebook reads two environment variables. ``PYRO_IB_DATA`` is the folder of the data sets that no dependency
ships; without it, a notebook that needs one generates a stand-in and says so. ``PYRO_IB_QUICK`` shortens the
fits, for the tests.
"""

import argparse
import base64
import io
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
# What other libraries say on import. Any other warning is one that a reader would meet, and fails the run.
IMPORT_NOTICES = r"IProgress not found|\s*ArviZ is undergoing|`torch.jit.script.*deprecated"


def executed(path: Path, data: Path | None = None, *, quick: bool = False) -> NotebookNode:
    """Return the notebook as a new kernel runs it, in an empty folder."""
    replaced = ("MPLBACKEND", "PYRO_IB_DATA", "PYRO_IB_QUICK")
    environment = {name: value for name, value in os.environ.items() if name not in replaced}
    environment["OMP_NUM_THREADS"] = "1"
    if data is not None:
        environment["PYRO_IB_DATA"] = str(data.resolve())
    if quick:
        environment["PYRO_IB_QUICK"] = "1"
    startup = f"import warnings; warnings.filterwarnings('ignore', {IMPORT_NOTICES!r}); del warnings"
    with TemporaryDirectory() as folder:
        client = NotebookClient(
            nbformat.read(path, 4),
            extra_arguments=[f"--IPKernelApp.code_to_run={startup}"],
            record_timing=False,
            coalesce_streams=True,
        )
        notebook = client.execute(cwd=folder, env=environment)
    if warned := printed(notebook, "stderr"):
        raise RuntimeError(f"{path.name} warns:\n{warned}")
    return notebook


def outputs(notebook: NotebookNode) -> list[NotebookNode]:
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(notebook: NotebookNode, stream: str = "stdout") -> str:
    return "".join(output.text for output in outputs(notebook) if output.get("name") == stream)


def pictures(notebook: NotebookNode, kind: str = "image/png") -> list[NotebookNode]:
    return [output.data for output in outputs(notebook) if kind in output.get("data", {})]


def with_palette(png: str) -> str:
    """Return a base64 PNG in 256 colours, which is about a third of its size."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    smaller = io.BytesIO()
    image.quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def store(path: Path, data: Path | None) -> None:
    notebook = executed(path, data)
    if "stand-in" in printed(notebook):
        raise SystemExit(f"{path.name} ran on a stand-in, so nothing was stored: give its data with --data")
    for picture in pictures(notebook):
        picture["image/png"] = with_palette(picture["image/png"])
    nbformat.write(notebook, path)
    print(f"{path.name}: {path.stat().st_size // 1000} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS, help="by default, all")
    parser.add_argument("--data", type=Path, help="the folder of the data sets")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        store(path, arguments.data)
