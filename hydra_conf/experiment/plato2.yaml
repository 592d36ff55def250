# @package _global_
# PLATO-2's three stages in turn, each in a folder of its name inside run.dir.
defaults:
  - override /model: plato2_314m

stages:
  stage1: plato2_stage1
  generation: plato2_stage2_generation
  evaluation: plato2_stage2_evaluation
run:
  dir: runs/plato2
