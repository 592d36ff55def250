"""The second backbone: transformers' own model, with our attention, convolution and delta rule, and with LoRA.

network.py      the backbone
skeleton.py     transformers' model with no weights, from its config
anatomy.py      its tensors, and which of them LoRA adapts and a base quantises
conversion.py   from the tensors in Hugging Face's files to those of the model
redirecting.py  the three functions that are replaced
norms.py        RMSNorm by one kernel, on a GPU
head.py         the output layer, with our loss
paths.py        the fall-back: each path of a tree alone
trial.py        the comparison that chooses between trees and the fall-back
adapters.py     LoRA's layers, their first values, and their product
frozen.py       a base's tensors, outside the optimiser: whole or sharded, plain or quantised
quantising.py   8 and 4 bits

transformers and PEFT take seconds to import, so that is left to the functions that need them.
"""
