"""Training on preferences. A comparison is a pair of a chosen and a rejected reply, or one reply with a label.

The replies of a pair are siblings, and the pairs of a thread have replies and contexts in common. So they are merged
into an excerpt, which processes each shared token once for all its comparisons, in any sample layout.

    merging.py   samples as a tree of tokens
    cutting.py   from a corpus's pairs or labels to excerpts
    index.py     the excerpts of a corpus, on disk
    mixture.py   those of several corpora, for the loader and the objectives
"""
