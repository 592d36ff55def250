# @package _global_
# PLATO-XL's recipe twice: on whole threads, and then in its published layout.
stages:
  threads: plato_xl
  xl: plato_xl
threads:
  data:
    style: thread
run:
  dir: runs/plato_xl_threads
