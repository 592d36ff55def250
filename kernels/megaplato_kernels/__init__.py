"""megaplato's kernels, in Triton for a GPU and in C for a CPU. They import nothing from megaplato.

attention/           attention over packed samples, under the prefix mask or the tree mask
bow/                 the bag-of-words loss, from one row of logits for each sample
pointwise/           the operations between a block's matmuls: norms, activations, RoPE, dropout and the residual sum
backends.py          chooses a device's implementation of those three, and checks it against a reference
recurrence/          the causal convolution and the gated delta rule, over trees
vector/              the C sources, and the code that compiles and calls them
rounding.py          rounds float32 weights to bf16 without losing small updates
launching.py         launches a Triton kernel
columns.py           concatenates q, k and v, or their gradients, without a copy
linear.py            a linear layer that uses the CPU's faster matmul library
skinny.py            a linear layer for a few tokens and a large weight matrix
streaming.py         the same for inference on a CPU, at the speed of memory bandwidth
cached_attention.py  attention for decoding, against a KV cache
aligned.py           the output layer's matmuls on a GPU, for a vocabulary of any size
likelihood.py        the output layer fused with its cross-entropy, a chunk of tokens at a time
dropout.py           dropout masks that depend only on a seed
triton_kernels.py    dropout masks inside a Triton kernel
"""
