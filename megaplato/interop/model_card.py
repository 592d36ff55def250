"""The README of an exported model: where it came from, what it was trained on, and how to run it."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from megaplato.model.weights import StoredModel

_USAGE = """\
```python
from transformers import pipeline

chat = pipeline("text-generation", model=".")
print(chat([{"role": "user", "content": "Hi!"}])[0]["generated_text"][-1]["content"])
```"""


def model_card(model: StoredModel) -> str:
    return "\n".join(_lines(model)) + "\n"


def _code(text: str) -> str:
    """As a code span, in which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def _lines(model: StoredModel) -> Iterator[str]:
    source = next((entry["source"] for entry in model.history if "source" in entry), None)
    yield from (
        "---",
        "library_name: transformers",
        "pipeline_tag: text-generation",
        "tags: [megaplato, conversational]",
    )
    if source and not PurePath(source).is_absolute():  # a name on the hub, and not a folder
        yield f"base_model: {json.dumps(source)}"
    yield from ("---", "", f"# A {model.spec.architecture} chat model", "")
    if source:
        name = PurePath(source).name if PurePath(source).is_absolute() else source
        yield from (f"It comes from {_code(name)}, whose licence applies.", "")
    if runs := [entry for entry in model.history if "steps" in entry]:
        yield from ("## Training", "", "With megaplato. The perplexity is that of held-out replies.", "")
        yield from (f"{number}. {_run(entry)}" for number, entry in enumerate(runs, 1))
        yield from ("", "It may repeat what its data says, private details included, and it may be wrong.", "")
    yield from ("## Use", "", "In this folder:", "", _USAGE, "")
    layout = model.spec.sample_layout
    if layout.shows_names:
        yield "It was trained on a group. A message may have a `name`, and `apply_chat_template` takes `speaker=NAME`."
        yield from ((f"By default it speaks as {_code(layout.speaker)}.", "") if layout.speaker else ("",))
    yield f"It has been set up for {layout.max_context:,} tokens of context, and replies of {layout.max_response:,}."


def _run(entry: dict[str, Any]) -> str:
    files = ", ".join(map(_code, entry.get("files", ()))) or "a corpus"
    line = f"{entry['steps']:,} steps over {entry['tokens']:,} tokens, from {files} with {entry['replies']:,} replies."
    for key, when in ("before", "before"), ("after", f"at step {entry.get('validated_step')}"):
        if perplexity := entry.get(key, {}).get("perplexity"):
            line += f" Perplexity {when}: {perplexity:.4g}."
    return line
