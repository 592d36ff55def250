"""megaplato's kernels. They are in Triton for a GPU, and in C for a CPU. They import nothing from megaplato.

attention/         attention over samples that lie end to end, under the prefix mask
bow/               the bag-of-words loss, from one row of logits for each sample
pointwise/         what lies between a block's matrix products: norms, activations, RoPE, dropout and the residual sum
backends.py        which implementation of those three a device gets, and how one is judged
recurrence/        the causal convolution and the gated delta rule, over trees
vector/            the C files, and their compiling
rounding.py        float32 weights in bf16, without the loss of small updates
launching.py       the launch of a Triton kernel
columns.py         q, k and v side by side, without copies
linear.py          a linear layer, by the CPU's faster library
scores.py          a linear layer for a few rows against a long table
streaming.py       the same in inference on a CPU, at the memory's rate
cached_attention.py  attention for decoding, against a KV cache
aligned.py         the output layer's matmuls on a GPU, for a vocabulary of any size
likelihood.py      the output layer with its loss, a chunk of rows at a time
dropout.py         dropout masks that depend on a seed alone
triton_kernels.py  the same masks inside a GPU's kernel
"""
