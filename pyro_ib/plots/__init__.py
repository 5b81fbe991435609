"""Plots. Each draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from pyro_ib.plots.adversarial import plot_budget, plot_samples
from pyro_ib.plots.attribution import plot_photo, plot_sentence
from pyro_ib.plots.codes import plot_codes, plot_dimensions
from pyro_ib.plots.columns import plot_path, plot_told_apart
from pyro_ib.plots.curve import plot_curve
from pyro_ib.plots.history import plot_history
from pyro_ib.plots.neighborhood import plot_neighborhood
from pyro_ib.plots.plane import animate_plane, plot_plane
from pyro_ib.plots.reliability import plot_reliability
from pyro_ib.plots.subgraph import plot_molecule, plot_subgraph

__all__ = [
    "animate_plane",
    "plot_budget",
    "plot_codes",
    "plot_curve",
    "plot_dimensions",
    "plot_history",
    "plot_molecule",
    "plot_neighborhood",
    "plot_path",
    "plot_photo",
    "plot_plane",
    "plot_reliability",
    "plot_samples",
    "plot_sentence",
    "plot_subgraph",
    "plot_told_apart",
]
