"""Plots. Each draws on the matplotlib axes that it is given, or on new ones, and returns them."""

from pyro_ib.plots.codes import plot_codes
from pyro_ib.plots.history import plot_history

__all__ = ["plot_codes", "plot_history"]
