"""An excerpt: some replies of one thread with their contexts, as a tree of segments that lie depth first.

A segment is a turn or a block of knowledge. Here `a` has the replies `b` and `c`, and `b` has the reply `d`:

    index      0   1   2     3   4   5     6   7    8   9
    token     <s>  a  </s>  <s>  b  </s>  <s>  d   <s>  c
    position   0   1   2     3   4   5     6   7    3   4
    end       10  10  10     8   8   8     8   8   10  10     the index after the last token that attends to this one
    target                   b </s>        d </s>   c </s>

A turn's closing token is an input only if something follows it.
"""

from typing import NamedTuple

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.data.layouts.thread import last_tokens
from megaplato.data.sample import KNOWLEDGE
from megaplato.data.trees import INDEX, Indices

SEGMENT = np.dtype(
    [
        ("node", INDEX),  # a message, or the last sentence of the knowledge
        ("kept", "<i4"),  # how many of a message's last tokens are shown
        ("role", "<i4"),
        ("type", "<i4"),
        ("rows", "<i4"),
        ("targets", "<i4"),  # how many tokens, from its first, predict the next token: 0 if it is only context
        ("position", "<i4"),  # of its first token
        ("end", "<i4"),  # of its subtree, as an index into the excerpt's tokens
    ]
)


class Excerpt(NamedTuple):
    ids: Indices  # [5, tokens]: token id, type, position, role and turn
    ends: Indices  # [tokens]: the index after each one's subtree
    output_tokens: Indices  # the index of the token that predicts each target
    targets: list[int]


def excerpt_of(segments: np.ndarray, corpus: Corpus, layout: SampleLayout) -> Excerpt:
    tokenizer = corpus.tokenizer
    tokens: list[int] = []
    output_tokens: list[int] = []
    targets = []
    for node, kept, _, token_type, length, target_count, _, _ in segments.tolist():
        if token_type == KNOWLEDGE:
            tokens += knowledge_block(corpus.sentences(node), layout, tokenizer)
            continue
        text = [*last_tokens(corpus.token_ids(node), kept), tokenizer.closing]
        output_tokens += range(len(tokens), len(tokens) + target_count)
        targets += text[:target_count]
        tokens += [tokenizer.opening, *text][:length]

    counts = segments["rows"]
    by_token = segments.repeat(counts)
    offsets = np.arange(len(by_token)) - (counts.cumsum() - counts).repeat(counts)  # of each token, in its segment
    ids = np.stack([np.array(tokens), by_token["type"], by_token["position"] + offsets, by_token["role"], 0 * offsets])
    return Excerpt(ids, by_token["end"].astype(np.int64), np.array(output_tokens, np.int64), targets)
