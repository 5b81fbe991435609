"""Encoders, and the guide half of each method."""
