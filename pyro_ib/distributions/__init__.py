"""Distributions that Pyro lacks, or has in a form that gives wrong rates."""
