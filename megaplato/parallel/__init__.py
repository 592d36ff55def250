"""How ranks divide a model, and agree with each other.

grid.py    which ranks work together: the tensor, data and pipeline groups
tensor.py  tensor parallelism's two operators, and which rows of a split tensor are a rank's
layers.py  linear layers, norms and embeddings that can be split over a tensor group
flat.py    a layer whose tensors share a few flat parameters, as a block's do
shards.py  the shard of a tensor that a rank holds after tensor parallelism and ZeRO
ranks.py   running a function on one rank or on all, and sharing its result or its error
"""
