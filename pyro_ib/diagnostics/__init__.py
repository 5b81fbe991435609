"""Checks of a fit, and posteriors that ArviZ's diagnostics are valid on."""
