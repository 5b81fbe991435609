"""The API reference: every public callable has an example that runs, and every parameter a description."""

import doctest
import inspect
import re
from importlib.util import find_spec

import pytest
from torch import nn

import pyro_ib as ib
from tests.public import is_machinery

MODULES = [ib, ib.plots]
if find_spec("gymnasium") and find_spec("stable_baselines3"):
    MODULES.append(ib.imitation)
if find_spec("rdkit"):
    MODULES.append(ib.molecules)

PUBLIC = {
    f"{module.__name__}.{name}".removeprefix("pyro_ib."): getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}


def is_ours(value):
    return value.__module__.startswith("pyro_ib.")


def methods_of(kind):
    """Yield the methods that the library adds to those of torch, Pyro, scikit-learn and gymnasium."""
    theirs = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    for name, method in inspect.getmembers(kind, inspect.isroutine):
        if not (name.startswith("_") or name in theirs or is_machinery(kind, name)) and is_ours(method):
            yield name, method


METHODS = {
    f"{owner}.{name}": method
    for owner, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for name, method in methods_of(kind)
}
EVERYTHING = PUBLIC | METHODS


def docstring(value):
    """A method may inherit its docstring, but a class has to speak for itself."""
    return inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value) or ""


def section(value, title):
    found = re.search(rf"^{title}:\n((?: +.*\n|\n)*)", docstring(value) + "\n", re.MULTILINE)
    return found[1] if found else ""


def faults_in_parameters(value):
    """Return the parameters that have no description, and the descriptions that have no parameter."""
    bare = value.__init__ is nn.Module.__init__  # Its signature names arguments that it refuses.
    parameters = set() if bare else set(inspect.signature(value).parameters) - {"self"}
    described = set(re.findall(r"^ {4}\*{0,2}(\w+):(?: +|\n {8})\S", section(value, "Args"), re.MULTILINE))
    return sorted(parameters - described), sorted(described - parameters)


def failures_of_examples(value):
    """Run a docstring's examples with no name defined, and return doctest's report of those that fail."""
    examples = doctest.DocTestParser().get_doctest(docstring(value), {}, value.__name__, None, 0)
    report = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(examples, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_callable_has_an_example_that_uses_it(name):
    examples = doctest.DocTestParser().get_examples(section(PUBLIC[name], "Example"))
    assert re.search(rf"\b{PUBLIC[name].__name__}\b", "".join(each.source for each in examples))


@pytest.mark.parametrize("name", [name for name, value in EVERYTHING.items() if ">>>" in docstring(value)])
def test_an_example_gives_what_it_shows_and_leaves_no_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if report := failures_of_examples(EVERYTHING[name]):
        pytest.fail(report, pytrace=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", EVERYTHING)
def test_the_parameters_are_those_described(name):
    assert docstring(EVERYTHING[name])
    assert faults_in_parameters(EVERYTHING[name]) == ([], [])


def test_the_search_finds_inherited_and_static_methods_and_no_hooks():
    assert {"fit", "plots.plot_codes", "CEB.novelty", "GIB.paper", "VIBRegressor.prepare"} <= set(EVERYTHING)
    assert not {"VIB.adapt", "VIB.state_dict", "VIBRegressor.set_fit_request"} & set(METHODS)


def test_a_faulty_docstring_is_caught():
    def scaled(x, factor, *rest, offset=0):
        """Scale ``x``.

        Args:
            x: A number. It is multiplied by
                factor: which is named here only in passing.
            *rest: Ignored.
            offset:
            shift: A parameter that has gone.

        Example:
            >>> 2 * 3
            7
            >>> import warnings
            >>> warnings.warn("an example must be quiet")
        """

    assert faults_in_parameters(scaled) == (["factor", "offset"], ["shift"])
    assert failures_of_examples(scaled).count("Failed example") == 2
