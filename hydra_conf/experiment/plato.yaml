# @package _global_
# The first PLATO, with its pre-training recipe: plain Adam at a constant rate. The paper starts it from BERT.
defaults:
  - override /model: plato

model:
  architecture: plato
  positions: 512
objective:
  name: plato
data:
  style: plato
  max_turns: 15
  max_context: 256
  max_response: 52
init:
  inherit: []
train:
  lr: 5e-5
  warmup: 0
  weight_decay: 0.0
  clip: 0.0
  batch_tokens: 4096 # about the paper's 64 samples
spikes:
  skip: true
run:
  dir: runs/plato
