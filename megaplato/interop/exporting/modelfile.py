"""Writes the Modelfile with which Ollama imports a GGUF file, and lists how Ollama then differs from training."""

import json
import re
from typing import NamedTuple

from megaplato.interop.exporting.chat import ChatSettings
from megaplato.interop.exporting.folder import GGUF_FILE
from megaplato.interop.exporting.go_template import go_template
from megaplato.interop.exporting.segments import CALL, NAME, REPLY, TemplateSegments, TextSlot, segments_of
from megaplato.model.spec import ModelSpec
from megaplato.terminal import printable
from megaplato.text.templates.constraints import USER
from megaplato.text.templates.template import ChatTemplate

# Ollama allocates the KV cache for the whole context when it loads a model, in fp16.
_CACHE_BYTES = 2 * 2**30
_MIN_CONTEXT = 8192
_KEY_ORDER = (
    "Ollama forgets the order of JSON keys, so in tools and earlier calls it lists the required parameters first and "
    "the others by name. Of a tool's schema it keeps only type, properties, required and $defs. Of a parameter it "
    "keeps only anyOf, type, items, description, enum and properties, in that order."
)


class Modelfile(NamedTuple):
    text: str
    differences: list[str]  # sentences on how Ollama's prompts differ from those of training


def modelfile(spec: ModelSpec, chat: ChatSettings, template: ChatTemplate, ends: list[str]) -> Modelfile:
    go, differences = _go_template(template, chat.reasoning, spec.sample_layout.system)
    if spec.style.shows_names:
        differences.append("Ollama's messages have no names, so it shows all users as one speaker.")
    context = _context_tokens(spec, chat)
    if context < chat.context_tokens:
        differences.append(
            f"Ollama reads {context:,} of the model's {chat.context_tokens:,} tokens, since it would set aside "
            f"{_kv_bytes_per_token(spec) * chat.context_tokens / 2**30:.1f} GB for all. To change that, edit num_ctx."
        )
    parameters = [
        *(("stop", json.dumps(end, ensure_ascii=False)) for end in ends),
        ("temperature", chat.temperature),
        ("top_k", chat.top_k),
        # Ollama's own defaults would narrow the sampling, and penalise every token that is in the context.
        ("top_p", 1),
        ("repeat_penalty", 1),
        ("num_ctx", context),
        *([("num_predict", chat.max_tokens)] if chat.max_tokens else []),
    ]
    lines = [
        *(f"# {printable(sentence)}" for sentence in differences),
        f"FROM ./{GGUF_FILE}",
        f'TEMPLATE """{go}"""',
        *(f"PARAMETER {name} {value}" for name, value in parameters),
    ]
    return Modelfile("\n".join(lines) + "\n", differences)


def _kv_bytes_per_token(spec: ModelSpec) -> int:
    return 2 * 2 * spec.layers * spec.key_width


def _context_tokens(spec: ModelSpec, chat: ChatSettings) -> int:
    """Returns the context length that a small machine has memory for. Ollama's default there is only 4,096."""
    affordable = _CACHE_BYTES // _kv_bytes_per_token(spec) // 1024 * 1024
    return min(chat.context_tokens, max(affordable, _MIN_CONTEXT))


def _go_template(template: ChatTemplate, reasons: bool, system: str | None) -> tuple[str, list[str]]:
    """Returns the Go template, and how it differs from the Jinja.

    It leaves tools out if they would be written wrongly. Ollama then refuses a request that has any.
    """
    differences = []
    always_reasons = template.text_of([{"role": USER, "content": "Hi"}]).rstrip().endswith("<think>")
    reasons = (reasons or always_reasons) and template.holds_reasoning
    if reasons and not always_reasons and "</think>" not in template.jinja:
        reasons = False
        differences.append("Ollama does not ask the model to reason, since that is not marked by <think>.")
    segments, tag = segments_of(template, False, reasons, bool(system)), ""
    if segments.faults:
        differences.append(f"Ollama's prompt is not always that of the chat template: {segments.faults[0]}.")
    if template.holds_tools:
        with_tools = segments_of(template, True, reasons, bool(system))
        faults = [fault for fault in with_tools.faults if fault not in segments.faults]
        if not faults and (tag := _call_tag(with_tools)):
            segments = with_tools
            differences.append(_KEY_ORDER)
        else:
            reason = faults[0] if faults else "Ollama could not find its calls in a reply"
            differences.append(f"Ollama will refuse tools, since it cannot follow the chat template: {reason}.")
    return go_template(segments, tag, system), differences


def _call_tag(segments: TemplateSegments) -> str:
    """Returns what the model writes before a call's JSON or its name. If that is nothing, it is the bracket."""
    for context, call in segments.by_part.get(CALL, {}).items():
        reply = segments.by_part[REPLY].get(context)
        if context.before == USER and not context.is_current and reply and TextSlot(NAME, "plain") in call:
            opening = str(call[0]).removeprefix(str(reply[0]).rstrip()).strip()
            tag = re.split(r"\[?\{", opening)[0].strip() or opening[:1]
            return tag if tag.isprintable() and '"' not in tag else ""
    return ""
