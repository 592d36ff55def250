# @package _global_
# PLATO-2's three phases in turn, each by its own experiment, in a folder of its name inside run.dir.
stages:
  stage1: plato2_stage1
  generation: plato2_stage2_generation
  evaluation: plato2_stage2_evaluation
run:
  dir: runs/plato2
