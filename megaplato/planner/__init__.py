"""Chooses a job's parallel layout, and estimates its memory and speed.

workload.py         describes the model and the step to train, and what each pipeline rank holds
measuring.py        measures the samples of a corpus, where the config's limits do not give their size
gpus.py             a performance model of a GPU and its links: the time of one kernel or one collective
memory.py           estimates a layout's peak memory, by formula
speed.py            estimates a layout's step time, by formula
wrapped_memory.py   the terms of those two formulas for a model that transformers builds
wrapped_speed.py
activations.py      counts the activations that such a model saves for the backward pass
methods.py          the fine-tuning methods: all weights, or LoRA on a base in 16, 8 or 4 bits
layouts.py          lists a job's possible layouts, and chooses the best
step_size.py        warns if train.batch_tokens does not suit the GPUs or the corpus
plan.py             builds the report of `megaplato plan`, which describing.py formats
rehearsal.py        `plan --rehearse`: counts the operations of a real step, and replay.py estimates their time
"""
