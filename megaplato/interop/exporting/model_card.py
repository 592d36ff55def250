"""Writes an exported model's README: its origin, its training, its evaluation, and how to run it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megaplato.data.layouts import style_of
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.terminal import printable

_BITS = {"int8": "8 bits", "nf4": "4 bits (NF4)"}
_ABOUT_REPORT = (
    "These figures compare the model before and after its last fine-tune. They were measured before an export rounded "
    "or quantised any weights. Each range is a 95% confidence interval."
)


def model_card(model: StoredModel, library: str, usage: str, naming: str) -> str:
    """Returns the README. `usage` shows how to run the model in `library`, and `naming` how to name speakers."""
    parts = _origin(model, library), _adapter(model), _training(model), _report(model), _use(model, usage, naming)
    return "".join(f"{line}\n" for part in parts for line in part)


def family_name(spec: ModelSpec) -> str:
    return json.loads(spec.wrapped.config)["model_type"] if spec.wrapped else spec.architecture


def _code(text: str) -> str:
    """Returns the text as a code span, in which nothing is markup or a terminal escape sequence."""
    return f"{_fence(text, 1)} {printable(' '.join(text.split()))} {_fence(text, 1)}"


def _fence(text: str, shortest: int) -> str:
    """Returns more backticks than the text has in a row."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _origin(model: StoredModel, library: str) -> Iterator[str]:
    imports = [entry for entry in model.history if "source" in entry]
    source = imports[0]["source"] if imports else None  # a name on the hub; a folder has none
    yield from ("---", f"library_name: {library}", "pipeline_tag: text-generation", "tags: [megaplato, conversational]")
    base = model.base.hub_name if model.base else source  # which may have been an adapter itself
    if base:
        yield f"base_model: {json.dumps(base)}"
    yield from ("---", "", f"# A {family_name(model.spec).removesuffix('_text')} chat model", "")
    if imports:
        yield from (f"It comes from {_code(source) if source else 'another model'}, whose licence applies.", "")


def _adapter(model: StoredModel) -> Iterator[str]:
    lora = model.history[-1].get("lora") if model.history else None
    if not lora:
        return
    yield f"It is a LoRA adapter of rank {lora['rank']}{'' if model.base else ', merged into its base'}."
    if bits := _BITS.get(lora["base"]):
        yield f"It was trained on a base that was quantised to {bits}."
        if model.base:
            yield "On the base as it was published, or as another program quantises it, its scores differ slightly."
        else:
            yield "These weights have that rounding, since it is what the adapter fits."
    yield ""


def _training(model: StoredModel) -> Iterator[str]:
    if runs := [entry for entry in model.history if "steps" in entry]:
        yield from ("## Training", "", "It was trained with megaplato. The perplexity is the validation split's.", "")
        yield from (f"{number}. {_run(entry)}" for number, entry in enumerate(runs, 1))
        yield from ("", "It may repeat what its data says, personal data included, and it may be wrong.", "")


def _run(entry: dict[str, Any]) -> str:
    line = f"{entry['steps']:,} steps over {entry['tokens']:,} tokens, from a corpus of {entry['replies']:,} replies."
    if preferences := entry.get("preferences"):
        line += " It was trained on preferences with {objective}, from {count:,} {unit}.".format(**preferences)
    for key, when in ("before", "before"), ("after", f"at step {entry.get('validated_step')}"):
        if perplexity := entry.get(key, {}).get("perplexity"):
            line += f" Perplexity {when}: {perplexity:.4g}."
    if entry.get("chose_step"):
        line += " That split was used to choose this step, so expect a higher perplexity on new conversations."
    return line


def _report(model: StoredModel) -> Iterator[str]:
    """Yields the last run's evaluation report. Earlier runs' reports describe other weights."""
    if report := model.history and model.history[-1].get("report"):
        text = printable("\n".join(report["lines"]))
        yield from ("## Evaluation", "", _ABOUT_REPORT, "", _fence(text, 3), text, _fence(text, 3), "")


def _use(model: StoredModel, usage: str, naming: str) -> Iterator[str]:
    yield from ("## Use", "", "In this folder:", "", usage, "")
    layout = model.spec.sample_layout
    if style_of(layout).shows_names:
        yield f"It was trained on a group. {naming}"
        yield from ((f"By default it speaks as {_code(layout.speaker)}.", "") if layout.speaker else ("",))
    if layout.system:
        yield from ("Its chat template holds a system prompt, for conversations that have none.", "")
    yield f"It reads up to {model.spec.reading_layout.longest:,} tokens, its reply included."
