"""Carries out a training run, from its config to its model folder."""
