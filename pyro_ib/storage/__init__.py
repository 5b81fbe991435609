"""Saved models, and all that is known of older formats."""
