"""On which side of the context a corpus's knowledge costs the fewest rows.

Before the context, it heads a trunk that all replies with that knowledge share, which suits a persona or a system
prompt. But knowledge that changes with each message would then repeat the whole context each time. After the context,
it and its reply are a side branch, and the context is shared whatever the knowledge.
"""

import numpy as np

from megaplato.data.corpus import Corpus
from megaplato.data.trees import NONE

_SURVEY_SAMPLES = 4096
_ANCESTORS = 4


def cheaper_knowledge_position(corpus: Corpus) -> str:
    """Judges by whether replies have the knowledge of one of their nearest ancestors, or other knowledge than those."""
    count = len(corpus.replies["train"])
    nodes = corpus.nodes[corpus.replies_at("train", np.arange(0, count, 1 + count // _SURVEY_SAMPLES))]
    nodes = nodes[nodes["knowledge"] != NONE]
    own, parents = nodes["knowledge"], nodes["parent"]
    is_repeated, has_earlier = np.zeros((2, len(nodes)), bool)
    for _ in range(_ANCESTORS):
        above = corpus.nodes.take(parents, mode="clip")
        is_repeated |= (parents != NONE) & (above["knowledge"] == own)
        has_earlier |= (parents != NONE) & (above["knowledge"] != NONE)
        parents = np.where(parents == NONE, NONE, above["parent"])
    return "before_context" if 2 * is_repeated.sum() >= has_earlier.sum() else "after_context"
