"""The network alone: one Transformer for every model, and what it costs to run."""
