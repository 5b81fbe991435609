"""The public callables of the library, and their options."""

import inspect
import re
from pathlib import Path

import pyro_ib as ib
from pyro_ib.inference.beta import BetaPolicy

ANSWERS = {"predict", "as_module", "encode", "posterior", "bounds", "rates", "novelty", "remember"}
"""The methods of ``Pair`` that are for its users. The others are for its subclasses, and for the library."""
SUBPACKAGES = ("plots", "imitation", "molecules")
MACHINERY = {
    ib.Pair: vars(ib.Pair).keys() - ANSWERS,
    BetaPolicy: vars(BetaPolicy).keys(),
    ib.BetaELBO: {"weighted_terms"},
}


def is_machinery(kind, method):
    return any(issubclass(kind, base) and method in names for base, names in MACHINERY.items())


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]]
        for p in parameters
    ]


def signatures():
    """Every public callable, and the public methods that the library gives each class."""
    names = {name: getattr(ib, name) for name in ib.__all__}
    names |= {f"{m}.{n}": getattr(getattr(ib, m), n) for m in SUBPACKAGES for n in public(m)}
    found = {name: signature(value) for name, value in names.items() if callable(value)}
    for name, kind in {**names, "GIB.paper()": type(ib.GIB.paper(1, 2))}.items():
        for method, value in inspect.getmembers(kind, inspect.isfunction) if inspect.isclass(kind) else ():
            public_method = not (method.startswith("_") or is_machinery(kind, method))
            if public_method and value.__module__.startswith("pyro_ib"):
                found[f"{name}.{method}"] = signature(value)
    return found


def inherited(name):
    """Whether a class's method is the very function of ``Pair`` or ``VIB``, whose cases then cover it."""
    owner, _, method = name.rpartition(".")
    kind = type(ib.GIB.paper(1, 2)) if owner == "GIB.paper()" else getattr(ib, owner, None)
    bases = [base for base in (ib.Pair, ib.VIB) if inspect.isclass(kind) and base is not kind]
    return any(getattr(base, method, None) is getattr(kind, method) for base in bases)


def public(module):
    return getattr(ib, module).__all__


def marked_as_covered():
    """The options that some test names in ``pytest.mark.covers``."""
    sources = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    return set(
        re.findall(r'"([\w.()]+:\w+)"', "".join(re.findall(r"mark\.covers\((.*?)\)\n", sources, re.S)))
    )
