# @package _global_
# PLATO-2's stage 1, with Knover's 32L recipe. There, the batch is one GPU's.
defaults:
  - override /model: plato2_1_6b

train:
  lr: 5e-4
  warmup: 3125
  batch_tokens: 8192
spikes:
  skip: true
run:
  dir: runs/plato2_1_6b_stage1
