# @package _global_
# PLATO-2's stage 2.1, with Knover's 32L recipe. There, the batch is one GPU's.
defaults:
  - override /model: plato2_1_6b

objective:
  name: latent
init:
  inherit: [architecture, data]
train:
  lr: 1e-5
  warmup: 3125
  batch_tokens: 1024
spikes:
  skip: true
run:
  dir: runs/plato2_1_6b_stage2_generation
