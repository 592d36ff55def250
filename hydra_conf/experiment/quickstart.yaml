# @package _global_
# A tiny model on the chats that come with the install, in a few minutes on two cores.
defaults:
  - override /model: tiny

model:
  dropout: 0.0 # the run is too short to overfit
data:
  builtin: chitchat
  path: data/quickstart
  max_turns: 1
  max_context: 32
  max_response: 24
  position_style: relative
train:
  steps: 2000
  batch_tokens: 1536
  lr: 2e-3
  schedule: linear
  warmup: 100
  clip: 1.0
valid:
  every: 500
spikes:
  skip: true
run:
  dir: runs/quickstart
