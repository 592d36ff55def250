# PLATO-2's smallest size.
layers: 12
hidden: 768
heads: 12
