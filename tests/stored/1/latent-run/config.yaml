model:
  layers: 2
  hidden: 8
  heads: 2
  ffn: null
  positions: null
  types: null
  roles: 3
  architecture: plato2
  dropout: 0.0
  init_std: 0.02
objective:
  name: latent
  latents: 3
data:
  max_context: 40
  max_response: 20
  max_knowledge: 20
  max_turns: null
  position_style: continuous
  truncate_first_turn: false
  knowledge_position: after_context
  knowledge_order: original
  knowledge_truncate: right
  style: plato2
  max_utterance: 50
  max_sentence: 16
  path: corpus
  builtin: null
train:
  steps: 2
  epochs: 1.0
  batch_tokens: 200
  micro_tokens: 4096
  lr: 0.03
  schedule: noam
  warmup: 1
  weight_decay: 0.01
  adam_eps: 1.0e-05
  clip: 0.1
  precision: auto
  recompute: false
parallel:
  tp: 2
  pp: 2
  chunks: 1
  zero: 3
  timeout: 600.0
  deepspeed: {}
init:
  path: null
  inherit:
  - architecture
curriculum:
  by: null
  model: null
  epochs: 1.0
valid:
  every: 500
  samples: 10000
  replies: 0
  prompts: []
checkpoint:
  every: 500
  minutes: 60.0
  keep: 2
log:
  every: 10
  profile: false
wandb:
  project: megaplato
  mode: disabled
run:
  dir: latent-run
seed: 0
stages: {}
