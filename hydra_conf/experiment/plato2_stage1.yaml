# @package _global_
# PLATO-2's stage 1, with Knover's 24L recipe. There, the batch is one GPU's.
defaults:
  - override /model: plato2_314m

train:
  lr: 1e-3
  warmup: 4000
  batch_tokens: 8192
spikes:
  skip: true
run:
  dir: runs/plato2_stage1
