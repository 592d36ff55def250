"""Training on whole threads, for data.style=thread.

layouts/thread.py lays out one reply. The replies of a thread begin alike, so they are merged into a trie, in which
each shared token is processed once. A trie of bounded size is an excerpt, which the loader takes as a sample.

    excerpts.py   what an excerpt is, and its tokens
    walking.py    links from each node to its children
    cutting.py    from a corpus's trees to excerpts
    index.py      the excerpts of a corpus, on disk
    mixture.py    those of several corpora, for the loader
    knowledge.py  on which side of the context a corpus's knowledge is shared most
"""
