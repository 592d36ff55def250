"""Estimates memory, and chooses a parallel layout."""
