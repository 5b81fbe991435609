"""Priors, likelihoods, and the model half of each method."""
