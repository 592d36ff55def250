"""The Modelfile by which Ollama imports a GGUF file. Its template is in Go's language.

Before version 0.30, Ollama reads only this template. Later ones take the file's Jinja template instead if that mentions
thinking or tools, as Qwen3's empty <think> block does. So the two templates must build the same prompt.
"""

import json

from megaplato.interop.exporting.chat import ChatSettings
from megaplato.interop.exporting.folder import GGUF_FILE

# Training drops the white space at either end of a text, and Ollama's templates have no function for that.
_DEFINE_TRIMMED = """\
{{- define "trimmed" }}
{{- if . }}{{ $last := len (slice . 1) }}
{{- if eq (index . 0) 9 10 13 32 }}{{ template "trimmed" (slice . 1) }}
{{- else if eq (index . $last) 9 10 13 32 }}{{ template "trimmed" (slice . 0 $last) }}
{{- else }}{{ . }}{{ end }}
{{- end }}
{{- end }}"""


def _quoted(text: str) -> str:
    """Returns a Go string. Ollama drops what is not printable from a Modelfile, and three quotes end its template."""
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    if character in "\n\\":
        return json.dumps(character)[1:-1]
    return character if character.isprintable() and character != '"' else f"\\U{ord(character):08x}"


def _written(text: str) -> str:
    """Returns an action that writes just this text."""
    return "{{ " + _quoted(text) + " }}" if text else ""


def _template(chat: ChatSettings) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    def parts(*roles: str) -> list[str]:
        messages = [{"role": role, "content": "Zq1"} for role in roles]
        (text,), _ = render_jinja_template([messages], None, None, chat.jinja, add_generation_prompt=True, **chat.named)
        return [*map(_written, text.split("Zq1"))]

    start, to_reply, to_user, asking = parts("user", "assistant", "user")
    before_system, after_system, _ = parts("system", "user")
    lines = [
        _DEFINE_TRIMMED,
        "{{- if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + start + "{{ end }}",
        '{{- $first := true }}{{ range .Messages }}{{ if ne .Role "system" }}',
        '{{- if eq .Role "assistant" }}' + to_reply + "{{ else if not $first }}" + to_user + "{{ end }}",
        '{{- $first = false }}{{ template "trimmed" .Content }}{{ end }}{{ end }}' + asking,
    ]
    return "\n".join(lines)


def modelfile(chat: ChatSettings, ends: list[str]) -> str:
    parameters = {
        "stop": json.dumps(ends[0], ensure_ascii=False),
        "temperature": chat.temperature,
        "top_k": chat.top_k,
        # Ollama's own defaults would narrow the choice, and penalise every token that the context has.
        "top_p": 1,
        "repeat_penalty": 1,
        "num_predict": chat.max_tokens,
        "num_ctx": chat.context_tokens,
    }
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{_template(chat)}"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters.items())]) + "\n"
