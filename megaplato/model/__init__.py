"""The networks: our own Transformer, a wrapper for those of transformers, and the formulas for their cost."""
