"""Train PLATO dialogue models in PyTorch. The interface is the `megaplato` command; every module here is internal."""
