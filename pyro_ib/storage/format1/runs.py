"""Format 1 of the files that the command writes beside a model."""

from pathlib import Path
from typing import Any

from pyro_ib.storage.format1.tables import upgraded_layout


def upgraded_preprocessing(saved: dict[str, Any]) -> dict[str, Any]:
    """Return ``preprocessing.json`` as this release would have written it. It named no model and no run."""
    added = {"multilabel": False, "interval_scores": None, "checksums": None}
    if saved["method"] == "subgraph":
        added |= {"format1_atoms": True, "standardize": False}
    tables = [layout and upgraded_layout(layout) for layout in saved["tables"]]
    return added | saved | {"tables": tables}


def refuse_resuming(folder: Path) -> None:
    """Raise for a run that was killed, whose checkpoints were trained on other rows and other features."""
    ways_on = ["another --out starts afresh"]
    if checkpoints := sorted(folder.glob("checkpoints/**/checkpoint.safetensors")):
        newest = max(checkpoints, key=lambda path: path.stat().st_mtime).parent
        ways_on.append(
            f"ib.load({newest.as_posix()!r}) opens its last checkpoint as a model, with its history"
        )
    if (folder / "model.json").exists():
        ways_on.append("its model is saved, and predict and embed take it")
    raise ValueError(
        f"the run in {folder} was begun by pyro-ib 0.1.0, which split the rows and made the features in "
        f"another way, so it is left as it is; {'; '.join(ways_on)}"
    )
