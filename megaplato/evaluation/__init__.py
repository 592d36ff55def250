"""Measures a model on held-out dialogue."""
