# @package _global_
# PLATO-XL as published: multi-party roles, relative positions, 2M tokens a step.
defaults:
  - override /model: plato_xl

model:
  types: 3
  roles: 128
data:
  max_context: 896
  max_response: 128
  position_style: relative
train:
  lr: 8e-5
  schedule: linear
  warmup: 200
  batch_tokens: 2097152
  # Each null is left to the planner.
  micro_tokens: null
  recompute: null
parallel:
  tp: null
  pp: null
  shard: null
spikes:
  skip: true
run:
  dir: runs/plato_xl
