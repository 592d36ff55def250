# @package _global_
# PLATO-2, with a phase on whole threads before its own three.
stages:
  threads: plato2_stage1
  stage1: plato2_stage1
  generation: plato2_stage2_generation
  evaluation: plato2_stage2_evaluation
threads:
  data:
    style: thread
run:
  dir: runs/plato2_threads
