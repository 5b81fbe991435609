"""Format 1 of the Graph IB."""

import torch

from pyro_ib.storage.format1.stored import StoredPair

RENAMED = {
    "model.spreading.": "model.propagation.",
    "guide.topics.rarity": "guide.feature_evidence.components.column_weights",
    "guide.topics.": "guide.feature_evidence.components.",
    "guide.gate.state": "guide.gate.state_weight",
    "guide.gate.topic": "guide.gate.feature_weight",
    "guide.gate.attr": "guide.gate.edge_weight",
    "guide.usual.values": "shift_guard.reference",
}
"""How the name of a tensor began, and how it begins now. The first that fits applies."""


def upgrade(stored: StoredPair) -> None:
    """The first release's network is a frozen class. The second's is today's, without its hidden layers."""
    if stored.kind == "GIB" and "edge_features" not in stored.arguments:
        stored.kind = "FirstGIB"
    elif stored.kind == "GIB":
        stored.arguments |= {
            "hidden": 0,
            "gate_hidden": 0,
            "shift_guard": True,
            "labelled_type": None,
            "edge_types": None,
        }
    if "guide.usual.values" in stored.tensors:
        _upgrade_tensors(stored)


def _upgrade_tensors(stored: StoredPair) -> None:
    tensors = stored.tensors = {_renamed(name): tensor for name, tensor in stored.tensors.items()}
    for name in [name for name in tensors if name.startswith("guide.norms.")]:
        norm, _, part = name.rpartition(".usual.")
        if part == "values":
            tensors[f"{norm}.moments"] = tensors.pop(name).view(2, -1)
        else:
            tensors[f"{norm}.started"] = tensors.pop(name)

    # Its rule gave no exemption to a training graph whose linked nodes differ.
    zero = torch.zeros_like(tensors.pop("guide.usual.seen"))
    tensors["shift_guard.exemption"] = zero

    loc, scale = tensors.pop("guide.attr_unit")
    tensors["guide.gate.edge_scaler.loc"] = loc.clone()
    tensors["guide.gate.edge_scaler.scale"] = scale.clone()

    # Its encoder's linear maps hold all its scaling, so the scalers before them are the identity.
    encoder = "guide.encoder" if "guide.encoder.bias" in tensors else "model.encoder"
    tensors[f"{encoder}.dropout"] = zero + stored.arguments.get("dropout", 0.7)
    for scaler, like in (("scaler", tensors[f"{encoder}.linear.loc"]), ("edge_scaler", loc)):
        tensors[f"{encoder}.{scaler}.loc"] = torch.zeros_like(like)
        tensors[f"{encoder}.{scaler}.scale"] = torch.ones_like(like)


def _renamed(name: str) -> str:
    for old, new in RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
