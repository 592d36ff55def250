"""Reads one file of dialogue as messages. Its format is recognised from its content, never from its name."""
