# @package _global_
# Goes on from the model at init.path, with its shape, objective and sample layout. The rates are Knover's for 24L.
init:
  inherit: [architecture, data, objective]
train:
  lr: 1e-5
  warmup: 500
  warmup_share: 0.1 # a small corpus would end inside that warm-up
  batch_tokens: 4096
run:
  dir: runs/finetune
