"""Describes, before `finetune` trains, how the replies are shown to the model."""

from pathlib import Path

import numpy as np

from megaplato.config import Config
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.trees import NONE, climb


def replies_counted(count: int) -> str:
    return "1 reply" if count == 1 else f"{count:,} replies"


def describe_targets(config: Config) -> list[str]:
    """Returns lines that say how the replies are shown to the model, and how many are truncated."""
    corpus = Corpus(Path(config.data.path))
    replies = corpus.replies["train"]
    lines = []
    if style_of(config.data).shows_names:
        lines.append("These are groups, so each turn shows its speaker's name. data.labels=roles hides the names.")
    if style_of(config.data).is_templated:  # a template truncates no text, and the run reports what it skips
        return lines
    if cut := int((corpus.nodes["length"][replies] + 2 > config.data.max_response).sum()):
        limit = f"data.max_response={config.data.max_response}"
        lines.append(f"Of {replies_counted(cut)} only the beginning is trained on, up to {limit} tokens.")
    if room := config.data.max_knowledge:
        _, misfits = climb(corpus.nodes, corpus.nodes["knowledge"][replies], np.full(len(replies), room + 1))
        if cut := int((misfits != NONE).sum()):
            limit = f"data.max_knowledge={room}"
            lines.append(f"For {replies_counted(cut)}, the system prompt or other knowledge is cut to {limit} tokens.")
    return lines
