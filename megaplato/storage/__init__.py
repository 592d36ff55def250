"""Reads and writes models, checkpoints and runs. No other package knows which files they have, or where."""
