# PLATO, which is BERT-base's size.
layers: 12
hidden: 768
heads: 12
