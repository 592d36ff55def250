"""The second backbone: transformers' own model, with our attention, convolution and delta rule, and with LoRA.

network.py      the backbone
meta_model.py   builds transformers' model from its config, with no weights
structure.py    lists its tensors, and which of them LoRA adapts and a base quantises
conversion.py   converts the tensors in Hugging Face's files to those of the model
patching.py     replaces its attention, convolution and delta rule with ours
norms.py        replaces its RMSNorms with one fused kernel, on a GPU
head.py         the output layer, with our chunked loss
paths.py        the fall-back, which runs each path of a tree alone
equivalence.py  the check that chooses between trees and the fall-back
adapters.py     LoRA's layers, their initial weights, and their merging
frozen.py       stores a base's tensors outside the optimiser: whole or sharded, plain or quantised
quantising.py   quantises matrices to 8 or 4 bits

transformers and PEFT take seconds to import, so that is left to the functions that need them.
"""
