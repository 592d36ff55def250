# @package _global_
# PLATO-2's stage 2.2, with Knover's 24L recipe. There, the batch is one GPU's.
defaults:
  - override /model: plato2_314m

objective:
  name: coherence
init:
  inherit: [architecture, data]
train:
  lr: 1e-4
  warmup: 4000
  batch_tokens: 4096 # true pairs only; Knover's 8,192 counts the false ones too
spikes:
  skip: true
run:
  dir: runs/plato2_stage2_evaluation
