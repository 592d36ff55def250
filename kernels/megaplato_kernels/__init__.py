"""megaplato's kernels. They need only torch, NumPy and, on a GPU, Triton. They import nothing from megaplato.

attention/   attention over samples that lie end to end, under the prefix mask
bow/         the bag-of-words loss, from one row of logits for each sample
backends.py  which implementation of those two a device gets, and how one is judged
linear.py    a linear layer, by the CPU's faster library
scores.py    a linear layer for a few rows against a long table
dropout.py   dropout masks that depend on a seed alone
"""
