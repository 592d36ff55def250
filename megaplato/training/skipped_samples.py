"""Writes out the samples of a step that was skipped, so that a person can look for the cause."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megaplato.data.mixture import place_of
from megaplato.data.sample_set import SampleSet
from megaplato.folders import write_atomically


def write_samples(samples: SampleSet, path: Path) -> None:
    """Writes a line of JSON for each reply."""
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in _replies(samples)))


def _replies(samples: SampleSet) -> Iterator[dict[str, Any]]:
    for key, position in zip(samples.keys.tolist(), samples.positions.tolist(), strict=True):
        for reply in samples.corpus.replies_in(key):
            number, node = place_of(reply)
            corpus = samples.corpus.corpora[number]
            parent = next(corpus.ancestors(node), None)
            yield {
                "position": position,
                "corpus": str(corpus.folder),
                "node": node,
                "after": None if parent is None else corpus.text_turn(parent).text,
                "reply": corpus.text_turn(node).text,
            }
