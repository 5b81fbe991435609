"""Brings a checkpoint of format 1 up to date."""

from typing import Any

from torch import Tensor

from pyro_ib.storage.format1.pairs import upgraded

FIRST_GIB = (
    "it is of the first release's GIB network, which can no longer be trained; "
    "ib.load opens its folder as a model, with its history"
)


def upgrade(header: dict[str, Any], sections: dict[str, dict[str, Tensor]]) -> None:
    """Change a checkpoint's header and tensors, in place, to what this release would have written."""
    settings = header["settings"]
    description, shapes = settings.pop("model")
    settings["pair"], sections["pair"] = upgraded(description, sections["pair"])
    if sections["best"]:
        _, sections["best"] = upgraded(description, sections["best"])
    settings["parameters"] = sorted(map(str, shapes))
    settings["fine_tuning"] = None
    header["progress"] |= {"inputs": None, "columns": {}, "fitted_rows": []}
    for name, state in sections.items():
        if name.startswith("beta ") and "step" in state:  # A schedule's count of steps was a buffer.
            state["_extra_state"] = state.pop("step")
    if settings["pair"].get("class") == "FirstGIB":
        header["progress"]["cannot_resume"] = FIRST_GIB


def has_checksum(metadata: dict[str, str]) -> bool:
    """The first release wrote none, and nothing else beside its header."""
    return len(metadata) > 1
