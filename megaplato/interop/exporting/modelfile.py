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
    """Ollama joins all system messages into .System, and leaves them among .Messages too."""
    parts = chat.template
    user, assistant = (parts.before_label + label + parts.after_label for label in (chat.user, chat.assistant))
    system = _written(parts.before_system) + '{{ template "trimmed" .System }}' + _written(parts.after_system)
    lines = [
        _DEFINE_TRIMMED,
        "{{- if .System }}" + system,
        "{{- else }}" + _written(parts.start) + "{{ end }}",
        '{{- range .Messages }}{{ if ne .Role "system" }}',
        '{{- if eq .Role "assistant" }}' + _written(assistant) + "{{ else }}" + _written(user) + "{{ end }}",
        '{{- template "trimmed" .Content }}' + _written(parts.end + parts.separator),
        "{{- end }}{{ end }}" + _written(assistant + parts.before_reply),
    ]
    return "\n".join(lines)


def modelfile(chat: ChatSettings) -> str:
    parameters = {
        "stop": json.dumps(chat.template.end, ensure_ascii=False),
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
