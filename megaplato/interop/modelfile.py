"""The Modelfile by which Ollama imports an exported folder. Its template is in Go's language."""

import json
from collections.abc import Mapping

from megaplato.text.tokenizers.chat import ChatTemplate

IMPORTED_BY_OLLAMA = "llama", "qwen2"  # the architectures that it reads from safetensors


def _written(text: str) -> str:
    """An action that writes just this text. Its quotes are escaped by number, so that three cannot end the template."""
    inside = json.dumps(text, ensure_ascii=False)[1:-1]
    return '{{ "' + inside.replace('\\"', "\\u0022") + '" }}' if text else ""


def modelfile(parts: ChatTemplate, labels: tuple[str, str], parameters: Mapping[str, float]) -> str:
    """`labels` head the user's turns and the model's. Ollama joins all system prompts into one."""
    user, bot = (parts.before_label + label + parts.after_label for label in labels)
    closing = _written(parts.end + parts.separator)
    lines = [
        "FROM .",
        'TEMPLATE """{{- if .System }}'
        + _written(parts.before_system)
        + "{{ .System }}"
        + _written(parts.after_system),
        "{{- else }}" + _written(parts.start) + "{{ end }}",
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}' + _written(user) + "{{ .Content }}" + closing,
        '{{- else if eq .Role "assistant" }}' + _written(bot) + "{{ .Content }}" + closing,
        "{{- end }}",
        "{{- end }}" + _written(bot + parts.before_reply) + '"""',
        f"PARAMETER stop {json.dumps(parts.end, ensure_ascii=False)}",
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
    ]
    return "\n".join(lines) + "\n"
