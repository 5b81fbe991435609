"""Format 1 of a run's record of how each table was read."""

from typing import Any

UNKNOWN_SHARE = 0.5
"""Format 1 did not count blanks. This stands for their share in a column that had some."""


def upgraded_layout(layout: dict[str, Any]) -> dict[str, Any]:
    """Return one table's entry of ``preprocessing.json`` as this release would have written it."""
    old = layout["features"]
    style = old["style"]
    features = {
        "columns": {
            name: _feature(each, style | each.get("style", {})) for name, each in old["columns"].items()
        },
        "left_out": old["left_out"],
        "style": {
            "decimal": style["decimal"],
            "dates": _date_order(style),
            "missing": style.get("missing"),
            "separator": style.get("separator"),
        },
    }
    return layout | {"features": features, "weighted": False}


def _date_order(style: dict[str, Any]) -> str | None:
    return {True: "dmy", False: "mdy", None: None}[style["day_first"]]


def _feature(old: dict[str, Any], style: dict[str, Any]) -> dict[str, Any]:
    kind = old["kind"]
    if kind == "text":
        return {"format": {"kind": kind}, "encoder": {"words": old["levels"]}, "unknown_share": UNKNOWN_SHARE}
    if kind == "category":
        encoder = {"levels": old["levels"], "apart": old.get("apart", [])}
        has_unknown = "" in old["levels"] or len(old["levels"]) == 256
        return {"format": {"kind": kind}, "encoder": encoder, "unknown_share": UNKNOWN_SHARE * has_unknown}

    loc, scale = old["parts"]["value"]
    return {
        "format": {
            "kind": kind,
            "convention": _date_order(style) if kind == "date" else style["decimal"],
            **{name: style[name] for name in ("unit", "dash_is_zero", "dotted_times") if name in style},
        },
        "encoder": {
            "loc": loc,
            "scale": scale,
            "fill": old["fill"],
            "tail": "logarithmic",
            "periodic": kind == "date",
            "edges": old["edges"],
            "flags_blanks": old["blanks"],
        },
        "unknown_share": UNKNOWN_SHARE * old["blanks"],
    }
