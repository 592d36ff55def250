"""Chooses how a job's ranks divide the work, and says what that will cost.

workload.py   what is to be trained, and the sizes of its pipeline stages
gpus.py       a model of a GPU and its links: what one kernel or one collective takes
memory.py     a layout's peak memory, by formula
speed.py      a layout's step time, by formula
wrapped_memory.py, wrapped_speed.py
              their parts for a model that transformers builds; activations.py counts what its layers keep
methods.py    all weights, or LoRA on a base of some kind
layouts.py    all layouts of a job, and the best of them
step_size.py  the warnings that train.batch_tokens suits neither the GPUs nor the corpus
plan.py       what `megaplato plan` reports; describing.py puts it into words
rehearsal.py  `plan --rehearse`: the counts of a real step; replay.py gives its time on the model of a GPU
"""
