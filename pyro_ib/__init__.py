"""Information bottlenecks as Pyro model/guide pairs.

The names in ``__all__`` are the public interface. They load on first use, so that the command
line answers without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyro_ib.version import __version__ as __version__

if TYPE_CHECKING:
    from pyro_ib import plots
    from pyro_ib.data.twelve_bits import twelve_bit_task
    from pyro_ib.diagnostics.diagnose import diagnose
    from pyro_ib.diagnostics.head import bayesian_head
    from pyro_ib.diagnostics.predictive import log_predictive_density, pareto_k
    from pyro_ib.estimators import VIBClassifier, VIBRegressor
    from pyro_ib.inference.beta import Anneal, Constant, DualAscent, WarmUp
    from pyro_ib.inference.curves import discrete_curve, gaussian_curve
    from pyro_ib.inference.elbo import BetaELBO
    from pyro_ib.inference.exact import discrete_ib
    from pyro_ib.inference.export import to_arviz
    from pyro_ib.inference.fit import fit
    from pyro_ib.inference.sweep import sweep
    from pyro_ib.information.estimators import binned_information, decoder_information, kernel_information
    from pyro_ib.information.plane import InformationPlane
    from pyro_ib.information.tables import (
        conditional_entropy,
        conditional_mutual_information,
        entropy,
        kl_divergence,
        mutual_information,
    )
    from pyro_ib.methods.dgi import DGI
    from pyro_ib.methods.discrete import DiscreteIB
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
    "DiscreteIB",
    "DualAscent",
    "ImageAugmentation",
    "InformationPlane",
    "MixturePrior",
    "NormalPrior",
    "TableMasking",
    "VIBClassifier",
    "VIBRegressor",
    "WarmUp",
    "bayesian_head",
    "binned_information",
    "conditional_entropy",
    "conditional_mutual_information",
    "decoder_information",
    "diagnose",
    "discrete_curve",
    "discrete_ib",
    "entropy",
    "fit",
    "gaussian_curve",
    "kernel_information",
    "kl_divergence",
    "linear_probe",
    "load",
    "log_predictive_density",
    "mutual_information",
    "pareto_k",
    "plots",
    "retrieval_precision",
    "save",
    "sweep",
    "to_arviz",
    "twelve_bit_task",
]

_MODULES = {
    "data.twelve_bits": ("twelve_bit_task",),
    "diagnostics.diagnose": ("diagnose",),
    "diagnostics.head": ("bayesian_head",),
    "diagnostics.predictive": ("log_predictive_density", "pareto_k"),
    "estimators": ("VIBClassifier", "VIBRegressor"),
    "inference.beta": ("Anneal", "Constant", "DualAscent", "WarmUp"),
    "inference.curves": ("discrete_curve", "gaussian_curve"),
    "inference.elbo": ("BetaELBO",),
    "inference.exact": ("discrete_ib",),
    "inference.export": ("to_arviz",),
    "inference.fit": ("fit",),
    "inference.sweep": ("sweep",),
    "information.estimators": ("binned_information", "decoder_information", "kernel_information"),
    "information.plane": ("InformationPlane",),
    "information.tables": (
        "conditional_entropy",
        "conditional_mutual_information",
        "entropy",
        "kl_divergence",
        "mutual_information",
    ),
    "methods.dgi": ("DGI",),
    "methods.discrete": ("DiscreteIB",),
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
