# PLATO-2 24L.
layers: 24
hidden: 1024
heads: 16
