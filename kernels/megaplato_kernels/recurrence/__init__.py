"""The layers that see earlier tokens without attention, over packed trees. They are plain PyTorch, for any device.

Each row gets what it would get on its own path from the root. The `Packing` is one of trees or of causal samples, with
a query for every row. All plans are made from its host arrays, so the host never waits for the device.

    ancestry.py     each row's parent
    convolution.py  a short causal convolution, whose earlier taps are a row's nearest ancestors
    pieces.py       the cutting of trees into pieces of at most 64 rows
    delta_rule.py   the gated delta rule, solved within each piece and passed on between them; and for decoding
"""

from .convolution import tree_convolution
from .delta_rule import continue_delta_rule, tree_delta_rule

__all__ = ["continue_delta_rule", "tree_convolution", "tree_delta_rule"]
