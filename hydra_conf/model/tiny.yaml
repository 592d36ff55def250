# Trains in minutes on a laptop.
layers: 3
hidden: 128
heads: 4
