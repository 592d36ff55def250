# PLATO-XL, 11B.
layers: 72
hidden: 3072
heads: 32
ffn: 18432
init_std: 0.01
