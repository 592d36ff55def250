"""The layers that see earlier tokens without attention, over packed trees. They are plain PyTorch, for any device.

Each token gets the result that it would get on its own path from the root. The `Packing` must be of trees or of causal
samples, with a query for every token. All plans are made from its host arrays, so the host never waits for the device.

    ancestry.py     each token's parent
    convolution.py  a short causal convolution, whose earlier taps are a token's nearest ancestors
    chunks.py       splits trees into chunks of at most 64 tokens
    delta_rule.py   the chunked gated delta rule, for training and for decoding
"""

from .convolution import tree_convolution
from .delta_rule import continue_delta_rule, tree_delta_rule

__all__ = ["continue_delta_rule", "tree_convolution", "tree_delta_rule"]
