# PLATO-2 32L.
layers: 32
hidden: 2048
heads: 32
