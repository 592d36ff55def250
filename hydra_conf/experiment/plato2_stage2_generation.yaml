# @package _global_
# PLATO-2's stage 2.1, with Knover's 24L recipe. There, the batch is one GPU's.
defaults:
  - override /model: plato2_314m

objective:
  name: latent
init:
  inherit: [architecture, data]
train:
  lr: 4e-5
  warmup: 4000
  batch_tokens: 4096
spikes:
  skip: true
run:
  dir: runs/plato2_stage2_generation
