"""Layers that hold no sample site."""
