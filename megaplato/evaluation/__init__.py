"""Evaluates a model on held-out dialogue, by itself or against another model."""
