# The keys and their defaults are in megaplato/config.py. An experiment chooses a size with `override /model`.
defaults:
  - model: null
  - _self_
