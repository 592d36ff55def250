"""Runs one rank of the real engine, at the real size and among the real number of ranks, with no GPU.

Its tensors are on torch's `meta` device, where they have shapes and no values. All that the rank would ask of a GPU or
of other ranks is recorded instead.

    events.py     the kinds of event that are recorded
    recorder.py   records torch's operators, the memory that they allocate, and Python's calls
    mocks.py      mocks of CUDA's streams, of NCCL and of Triton
    step.py       sets the engine up, and records a step
"""
