"""An excerpt: some replies of one thread with their contexts, as a tree of segments that lie depth first.

A segment is a turn or a block of knowledge. Here `a` has the replies `b` and `c`, and `b` has the reply `d`:

    row        0   1   2     3   4   5     6   7    8   9
    token     <s>  a  </s>  <s>  b  </s>  <s>  d   <s>  c
    position   0   1   2     3   4   5     6   7    3   4
    end       10  10  10     8   8   8     8   8   10  10     the row after the last one that sees this one
    target                   b </s>        d </s>   c </s>

A turn's closing token is fed only if something follows it.
"""

from typing import NamedTuple

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.layouts.framing import framing_of
from megaplato.data.layouts.thread import last_pieces
from megaplato.data.sample import KNOWLEDGE
from megaplato.data.trees import INDEX, Indices

SEGMENT = np.dtype(
    [
        ("node", INDEX),  # a message, or the last sentence of the knowledge, or NONE for how a template starts
        ("kept", "<i4"),  # how many of a message's last pieces are shown
        ("role", "<i4"),
        ("type", "<i4"),
        ("rows", "<i4"),
        ("targets", "<i4"),  # how many rows, from its header's last, predict the next token: 0 if it is only context
        ("position", "<i4"),  # of its first row
        ("end", "<i4"),  # of its subtree, in the excerpt's rows
    ]
)


class Excerpt(NamedTuple):
    ids: Indices  # [5, rows]: token, type, position, role and turn
    ends: Indices  # [rows]: the row after each one's subtree
    read_rows: Indices  # those that predict a target
    targets: list[int]


def excerpt_of(segments: np.ndarray, corpus: Corpus, layout: SampleLayout) -> Excerpt:
    framing = framing_of(layout, corpus.tokenizer)
    tokens: list[int] = []
    read_rows: list[int] = []
    targets = []
    for node, kept, role, token_type, rows, learnt, _, _ in segments.tolist():
        if token_type == KNOWLEDGE:
            tokens += framing.knowledge(corpus.sentences(node))
            continue
        turn = next(corpus.path_to_root(node))
        header, text = framing.header(role, turn.speaker), last_pieces(turn.pieces, kept) + framing.closing
        opening = len(tokens) + len(header) - 1
        read_rows += range(opening, opening + learnt)
        targets += text[:learnt]
        tokens += (header + text)[:rows]

    counts = segments["rows"]
    by_row = segments.repeat(counts)
    offsets = np.arange(len(by_row)) - (counts.cumsum() - counts).repeat(counts)  # of each row, in its segment
    ids = np.stack([np.array(tokens), by_row["type"], by_row["position"] + offsets, by_row["role"], 0 * offsets])
    return Excerpt(ids, by_row["end"].astype(np.int64), np.array(read_rows, np.int64), targets)
