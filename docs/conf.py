"""The manual as a site: ``sphinx-build -W --keep-going -c docs . build/docs``, or ``make docs``.

The source folder is the repository, so a relative link to a notebook or a script works both here and on a
git host. The pages hold no Sphinx markup: the contents come from the links in ``index.md``, and the API
reference from the package.
"""

import dataclasses
import inspect
import re
from pathlib import Path

from docutils import nodes
from docutils.utils.math import MathError
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx import addnodes
from sphinx.util import logging
from torch import nn

import pyro_ib

DOCS = Path(__file__).parent
# docutils sets the subscript of an accented letter beneath it, unless a group ends in something else.
ACCENTED = re.compile(r"(\\(?:hat|tilde|bar)(?: \\?\w+?|\{[^{}]*\}))_")
SPACED_LOG = '<mo lspace="0.17em" rspace="0.17em">log</mo>'
# The bar of a KL would grow as tall as a sum beside it.
SHORT_BAR = '<mo stretchy="false">‖</mo>'
# A plain word such as ``fit`` may be a command or an argument, so it counts only after ``ib.``.
PUBLIC_NAME = re.compile(r"(?:ib\.|(?![a-z]+(?:\(|$)))([\w.]+)(?:\(|$)")
NOVELTY = {"novelty", "novelty_threshold", "remember"}
ANSWERS = {"encode", "posterior", "bounds", "rates"}
# These inherit ``novelty`` from ``Pair``, and always refuse it.
WITHOUT_NOVELTY = {"AttributionIB", "DGI", "DiscreteIB", "GIB", "PaperGIB"}
# What ``fit`` stores on a pair for the library's own use.
BOOKKEEPING = ["fitted_rows", "novelty_reference"]

project, author, release = "pyro-ib", "The pyro-ib developers", pyro_ib.__version__
copyright = f"2026, {author}"
strip_signature_backslash = True
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "tests"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
nb_execution_mode = "off"

autodoc_typehints = "none"
autosummary_generate = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", f"pyro-ib {release}"
html_copy_source = False
html_math_renderer = "mathml"
html_static_path, html_css_files = ["static"], ["manual.css"]


def _ours(value):
    return inspect.isclass(value) and value.__module__.startswith("pyro_ib.")


def _for_users(kind, name):
    """A method's page leaves out the hooks and tools of ``Pair``, which that class's own page describes."""
    if name in ("predict", "as_module"):
        return kind.predicts
    if name in NOVELTY:
        return kind.__name__ not in WITHOUT_NOVELTY
    return name not in vars(pyro_ib.Pair) or name in ANSWERS


def _members(kind):
    """Return a class's public members, inherited ones too, but for torch's and scikit-learn's."""
    found = {}
    for base in filter(_ours, reversed(kind.__mro__)):
        found |= vars(base)
    others = [base for base in kind.__mro__ if not _ours(base)]
    return {
        name: member
        for name, member in sorted(found.items())
        if not name.startswith("_")
        and not hasattr(nn.Module, name)
        and name not in getattr(kind, "_fields", ())  # A named tuple's docstring describes them.
        and (member.__doc__ or not any(name in vars(base) for base in others))  # It would show their text.
        and getattr(member, "__module__", "pyro_ib").startswith("pyro_ib")
        and (kind is pyro_ib.Pair or not issubclass(kind, pyro_ib.Pair) or _for_users(kind, name))
    }


def _returned(value):
    """Yield the library's classes that a function, or a class's methods and fields, give back."""
    if dataclasses.is_dataclass(value):
        yield from filter(_ours, (field.type for field in dataclasses.fields(value)))
    calls = [getattr(value, name) for name in _members(value)] if inspect.isclass(value) else [value]
    yield from filter(_ours, (getattr(call, "__annotations__", {}).get("return") for call in calls))


def _reference():
    """Return each section of the API reference, as its objects by their full names."""

    def public(module):
        found = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
        return {name: value for name, value in found.items() if callable(value)}

    def by_home(kinds):
        return {f"{kind.__module__}.{kind.__name__}": kind for kind in kinds}

    top = public(pyro_ib)
    sections = {
        "Classes": {name: value for name, value in top.items() if inspect.isclass(value)},
        "Functions": {name: value for name, value in top.items() if not inspect.isclass(value)},
        "Plots": public(pyro_ib.plots),
        "Molecules": public(pyro_ib.molecules),
        "Imitation": public(pyro_ib.imitation),
    }
    seen = [value for section in sections.values() for value in section.values()]
    named = len(seen)
    for value in seen:
        seen += [kind for kind in dict.fromkeys(_returned(value)) if kind not in seen]
    return sections | {"Results": by_home(seen[named:])}


def _page(path, value):
    title = path.rpartition(".")[2]
    text = f"``{title}``\n{'=' * (len(title) + 4)}\n\n"
    if not inspect.isclass(value):
        return f"{text}.. autofunction:: {path}\n"
    members = _members(value)
    text += f".. autoclass:: {path}\n   :members:\n   :inherited-members:\n"
    foreign = [name for name in dir(value) if name not in members and not name.startswith("_")]
    return f"{text}   :exclude-members: {', '.join(foreign + BOOKKEEPING)}\n"


def write_reference(app):
    """Write a page for each public name into ``docs/api``, which git is told to ignore."""
    sections, folder = _reference(), DOCS / "api"
    files = {
        f"{path}.rst": _page(path, value) for section in sections.values() for path, value in section.items()
    }
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("*.rst"):
        if stale.name not in files:
            stale.unlink()
    for name, text in {**files, ".gitignore": "*\n"}.items():
        if not (folder / name).exists() or (folder / name).read_text("utf-8") != text:
            (folder / name).write_text(text, "utf-8")


def _contents(pages, caption=""):
    options = f":caption: {caption}\n" if caption else ""
    return f"\n```{{toctree}}\n:hidden:\n:glob:\n{options}\n" + "\n".join(pages) + "\n```\n"


def add_contents(app, page, source):
    if page == root_doc:
        for section in source[0].split("\n## ")[1:]:
            if pages := re.findall(r"^[|-] \[.+?\]\(([^)#]+)\)", section, re.MULTILINE):
                source[0] += _contents(pages, section.partition("\n")[0])
    elif page == "docs/benchmarks":
        source[0] += _contents(["benchmarks/*"])
    elif page == "docs/api":
        for title, paths in _reference().items():
            rows = "".join(f"   ~{path}\n" for path in paths)
            source[0] += (
                f"\n## {title}\n\n```{{eval-rst}}\n.. autosummary::\n   :nosignatures:\n\n{rows}```\n"
            )
            source[0] += _contents(f"api/{path}" for path in paths)


def link_public_names(app, tree):
    """Link a name in the text, such as ``ib.fit``, to its page of the reference."""
    if app.env.docname.startswith("docs/api"):
        return
    for literal in list(tree.findall(nodes.literal)):
        found = PUBLIC_NAME.match(literal.astext())
        if found and not isinstance(literal.parent, nodes.title | nodes.reference | nodes.inline):
            target = f"pyro_ib.{found[1]}"
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
            literal.replace_self(link)
            link += literal


def refuse_misread_colons(app, tree):
    """Napoleon takes whatever precedes a colon for a type, in a property's summary and under Returns."""
    for field in tree.findall(nodes.field_name):
        if field.astext().lower() in ("type", "return type", "rtype"):
            logging.getLogger(__name__).warning("a docstring's colon was read as a type", location=field)


def keep_figures_whole(app, tree):
    """Keep a mean on one line with its spread, however narrow the column."""
    for text in list(tree.findall(nodes.Text)):
        if " ± " in text and isinstance(text.parent, nodes.paragraph):
            text.parent.replace(text, nodes.Text(text.replace(" ± ", "\N{NBSP}±\N{NBSP}")))


def write_mathml(writer, node):
    """Browsers draw MathML by themselves, so the site needs no script from the network."""
    block = isinstance(node, nodes.math_block)
    try:
        for formula in node.astext().strip().split("\n\n"):
            formula = ACCENTED.sub(r"{\1{}}_", formula)
            markup = tex2mathml(formula, as_block=block).replace("<mi>log</mi>", SPACED_LOG)
            markup = markup.replace("<mo>‖</mo>", SHORT_BAR)
            writer.body.append(f'<div class="formula">{markup}</div>' if block else markup)
    except MathError as error:
        logging.getLogger(__name__).warning("%s", error, location=node)
    raise nodes.SkipNode


def write_front_door(app, error):
    if error is None and app.builder.format == "html":
        page = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
        Path(app.outdir, "index.html").write_text(page, "utf-8")


def setup(app):
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_contents)
    app.connect("doctree-read", link_public_names)
    app.connect("doctree-read", refuse_misread_colons)
    app.connect("doctree-read", keep_figures_whole)
    app.connect("env-get-outdated", lambda *_: ["docs/api"])
    app.connect("build-finished", write_front_door)
