"""Training in a chat template, for data.labels.

layouts/chat.py renders one reply with its prompt. Those sequences begin alike, so they are merged into a trie of
tokens, which holds a shared prefix once. A thread's trie is an excerpt, and a micro-batch merges its excerpts.

    trie.py       sequences as a trie, and its packed tokens
    splicing.py   the prompts of a very long thread, without rendering all of it for each reply
    cutting.py    from a corpus's trees to excerpts
    index.py      the excerpts of a corpus, on disk
    mixture.py    those of several corpora, for the loader
"""
