# The keys and their defaults are in megaplato/config.py.
defaults:
  - schema
  - model: small
  - _self_
