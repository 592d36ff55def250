# @package _global_
# PLATO-2's first stage, with the rate and warm-up of Knover's 24L recipe. There, 8,192 tokens is one GPU's batch.
defaults:
  - override /model: plato2_314m

train:
  lr: 1e-3
  schedule: noam
  warmup: 4000
  batch_tokens: 8192
run:
  dir: runs/plato2_stage1
