"""An SDF file as a table."""

from pathlib import Path

import pandas as pd

from pyro_ib.molecules.smiles import FILE_ORDER
from pyro_ib.molecules.toolkit import Chem, rdBase


def read_sdf(path: Path) -> pd.DataFrame:
    """Return a row of text for each record: ``smiles``, its title as ``name``, and its data fields.

    A record that RDKit cannot read keeps its row, with nothing but a remark in place of the SMILES.
    """
    with path.open("rb") as file, rdBase.BlockLogs():
        records = list(Chem.ForwardSDMolSupplier(file))
    if all(record is None for record in records):
        raise ValueError(f"{path.name} holds no molecule that RDKit can read as SDF")
    try:
        rows = [{"smiles": "(an unreadable record)"} if each is None else _row(each) for each in records]
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} has a title or a data field that is not UTF-8; save it so") from None
    return pd.DataFrame(rows, dtype=object).fillna("")


def _row(record: Chem.Mol) -> dict[str, str]:
    fields = {
        name: record.GetProp(name).strip() for name in record.GetPropNames() if name.lower() != "smiles"
    }
    title = {} if "name" in map(str.lower, fields) else {"name": record.GetProp("_Name").strip()}
    return {"smiles": _ordered_smiles(record), **title, **fields}


def _ordered_smiles(record: Chem.Mol) -> str:
    """Return a CXSMILES that remembers the order of the record's atoms."""
    smiles = Chem.MolToSmiles(record)
    if not smiles:
        return ""
    places = record.GetProp("_smilesAtomOutputOrder").strip("[,]").split(",")
    properties = ":".join(f"{atom}.{FILE_ORDER}.{place}" for atom, place in enumerate(places))
    return f"{smiles} |atomProp:{properties}|"
