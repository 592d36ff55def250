# Trains in hours on a laptop.
layers: 6
hidden: 384
heads: 6
