"""Training on whole threads, for data.style=thread.

layouts/thread.py lays out one reply. The replies of a thread begin alike, so they are merged into a trie, in which
each row is fed once. A trie of bounded size is an excerpt, and is what the loader takes as a sample.

    excerpts.py   what an excerpt is, and its rows
    walking.py    the ways down a corpus's trees
    cutting.py    from a corpus's trees to excerpts
    index.py      the excerpts of a corpus, on disk
    mixture.py    those of several corpora, for the loader
    knowledge.py  on which side of the context a corpus's knowledge is shared most
"""
