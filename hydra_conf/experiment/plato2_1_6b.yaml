# @package _global_
# PLATO-2's three stages in turn, each in a folder of its name inside run.dir.
defaults:
  - override /model: plato2_1_6b

stages:
  stage1: plato2_1_6b_stage1
  generation: plato2_1_6b_stage2_generation
  evaluation: plato2_1_6b_stage2_evaluation
run:
  dir: runs/plato2_1_6b
