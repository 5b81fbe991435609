"""Information bottlenecks as Pyro model/guide pairs.

The names in ``__all__`` are the public interface. They load on first use, so that the command
line answers without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyro_ib.version import __version__ as __version__

if TYPE_CHECKING:
    from pyro_ib import plots
    from pyro_ib.inference.beta import Anneal, Constant, DualAscent, WarmUp
    from pyro_ib.inference.elbo import BetaELBO
    from pyro_ib.inference.export import to_arviz
    from pyro_ib.inference.fit import fit
    from pyro_ib.methods.dgi import DGI
    from pyro_ib.methods.gib import GIB
    from pyro_ib.methods.mib import MIB
    from pyro_ib.methods.vdb import VDB
    from pyro_ib.methods.vgan import VGAN
    from pyro_ib.methods.vib import VIB
    from pyro_ib.models.priors import MixturePrior, NormalPrior
    from pyro_ib.nn.augment import ImageAugmentation, TableMasking
    from pyro_ib.probes import linear_probe, retrieval_precision
    from pyro_ib.storage import load, save

__all__ = [
    "DGI",
    "GIB",
    "MIB",
    "VDB",
    "VGAN",
    "VIB",
    "Anneal",
    "BetaELBO",
    "Constant",
    "DualAscent",
    "ImageAugmentation",
    "MixturePrior",
    "NormalPrior",
    "TableMasking",
    "WarmUp",
    "fit",
    "linear_probe",
    "load",
    "plots",
    "retrieval_precision",
    "save",
    "to_arviz",
]

_MODULES = {
    "inference.beta": ("Anneal", "Constant", "DualAscent", "WarmUp"),
    "inference.elbo": ("BetaELBO",),
    "inference.export": ("to_arviz",),
    "inference.fit": ("fit",),
    "methods.dgi": ("DGI",),
    "methods.gib": ("GIB",),
    "methods.mib": ("MIB",),
    "methods.vdb": ("VDB",),
    "methods.vgan": ("VGAN",),
    "methods.vib": ("VIB",),
    "models.priors": ("MixturePrior", "NormalPrior"),
    "nn.augment": ("ImageAugmentation", "TableMasking"),
    "probes": ("linear_probe", "retrieval_precision"),
    "storage": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in ("plots", "imitation"):
        return import_module(f"pyro_ib.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"pyro_ib.{module}"), name)
    raise AttributeError(f"module 'pyro_ib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
