"""Chooses the side of the context on which a corpus's knowledge costs the fewest input tokens.

Before the context, it heads a prefix that all replies with that knowledge share, which suits a persona or a system
prompt. But knowledge that changes with each message would then repeat the whole context each time. After the context,
it and its reply are a side branch, and the context is shared whatever the knowledge.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.trees import NONE, climb

if TYPE_CHECKING:  # it imports the styles, and the thread style imports this file
    from megaplato.data.corpus import Corpus

_SURVEY_SAMPLES = 1024  # of each corpus
_ANCESTORS = 8  # among which a reply's knowledge is looked for


def cheaper_knowledge_position(corpora: Iterable[Corpus], layout: SampleLayout) -> str:
    saved = 0
    for corpus in corpora:
        try:
            saved += _tokens_saved_before(corpus, layout) if corpus.has_knowledge else 0
        except IndexError:  # in pages that have not been checked yet
            raise corpus.damaged_nodes() from None
    return "before_context" if saved >= 0 else "after_context"


def _tokens_saved_before(corpus: Corpus, layout: SampleLayout) -> int:
    """Estimates how many fewer tokens an epoch has with the knowledge before the context than with it after."""
    nodes, count = corpus.nodes, len(corpus.replies["train"])
    stride = 1 + count // _SURVEY_SAMPLES
    replies = nodes[corpus.replies["train"][::stride]]
    replies = replies[replies["knowledge"] != NONE]
    own, parents = replies["knowledge"], replies["parent"]
    known, misfit = climb(nodes, own, np.full(len(own), layout.max_knowledge))
    known[misfit != NONE] = layout.max_knowledge
    room = np.full(len(own), layout.max_context)

    # After the context, a reply brings its knowledge and a bare copy of the turn before it.
    after = known + climb(nodes, parents, room, 1)[0]
    # Before it, a reply brings the turns since an ancestor with the same knowledge, or else all of both.
    before = known + climb(nodes, parents, room)[0]
    ancestors = parents
    for between in range(_ANCESTORS):
        is_same = (ancestors != NONE) & (nodes["knowledge"][ancestors] == own)
        before = np.where(is_same, np.minimum(before, climb(nodes, parents, room, between)[0]), before)
        ancestors = np.where(ancestors == NONE, NONE, nodes["parent"][ancestors])
    return stride * int((after - before).sum())
