"""Writes a chat template's segments (see segments.py) in Go's template language, which Ollama reads."""

import json
from collections.abc import Mapping

from megaplato.interop.exporting.segments import (
    CALL,
    GENERATION_PROMPT,
    NAME,
    PREFACE,
    REPLY,
    RESULT,
    START,
    THOUGHT,
    TOOLS,
    SegmentContext,
    TemplateSegment,
    TemplateSegments,
    TextSlot,
)
from megaplato.text.templates.constraints import SYSTEM, USER

_CONDITIONS = {"is_current": "$current", "has_system": "$.System", "has_tools": "$.Tools", "thinks": "$.Think"}
_VALUES = {SYSTEM: "$system", THOUGHT: ".Thinking", NAME: ".Function.Name"}
# Ollama has no function that trims a text, and its JSON has no spaces and escapes <, > and &.
_DEFINE_TRIMMED = """\
{{- define "trimmed" }}
{{- if . }}{{ $last := len (slice . 1) }}
{{- if eq (index . 0) 9 10 13 32 }}{{ template "trimmed" (slice . 1) }}
{{- else if eq (index . $last) 9 10 13 32 }}{{ template "trimmed" (slice . 0 $last) }}
{{- else }}{{ . }}{{ end }}
{{- end }}
{{- end }}"""
_DEFINE_JSON = r"""{{- define "jsonINDENT" }}{{ $rest := . }}{{ $quoted := false }}{{ $margin := "" }}
{{- range len . }}{{ if $rest }}{{ $taken := 1 }}{{ $byte := slice $rest 0 1 }}
{{- if eq $byte "\\" }}{{ $taken = 2 }}{{ $byte = slice $rest 0 2 }}
{{- if eq $byte "\\u" }}{{ $taken = 6 }}{{ $byte = slice $rest 0 6 }}{{ end }}
{{- if eq $byte "\\u003c" }}<{{ else if eq $byte "\\u003e" }}>{{ else if eq $byte "\\u0026" }}&
{{- else }}{{ $byte }}{{ end }}
{{- else if eq $byte "\x22" }}{{ $quoted = not $quoted }}{{ $byte }}
{{- else if $quoted }}{{ $byte }}
{{- else if eq $byte ":" }}{{ ": " }}
BRACKETS
{{- else }}{{ $byte }}{{ end }}
{{- $rest = slice $rest $taken }}{{ end }}{{ end }}
{{- end }}"""
_ON_ONE_LINE = '{{- else if eq $byte "," }}{{ ", " }}'
_INDENTED = r"""{{- else if eq $byte "," }},{{ "\n" }}{{ $margin }}
{{- else if eq $byte "{" "[" }}
{{- if eq (slice $rest 1 2) "}" "]" }}{{ $taken = 2 }}{{ slice $rest 0 2 }}
{{- else }}{{ $margin = printf "%s%INDENTs" $margin "" }}{{ $byte }}{{ "\n" }}{{ $margin }}{{ end }}
{{- else if eq $byte "}" "]" }}{{ $margin = slice $margin INDENT }}{{ "\n" }}{{ $margin }}{{ $byte }}"""
# Ollama forgets the order of keys. This sets $all to the JSON of $entries, with those that are $required first.
_ORDERED = """{{ $all := "" }}
{{- range $wanted := $required }}{{ range $name, $each := $entries }}
{{- if eq $name $wanted }}{{ $all = printf "%s,%s:%s" $all (json $name) (json $each) }}{{ end }}{{ end }}{{ end }}
{{- range $name, $each := $entries }}{{ $optional := true }}
{{- range $required }}{{ if eq . $name }}{{ $optional = false }}{{ end }}{{ end }}
{{- if $optional }}{{ $all = printf "%s,%s:%s" $all (json $name) (json $each) }}{{ end }}{{ end }}
{{- if $all }}{{ $all = slice $all 1 }}{{ end }}{{ $all = printf "{%s}" $all }}"""
_ORDER_ARGUMENTS = """
{{- $called := .Function.Name }}{{ $entries := .Function.Arguments }}{{ $required := 0 }}
{{- range $.Tools }}{{ if eq .Function.Name $called }}{{ $required = .Function.Parameters.Required }}{{ end }}
{{- end }}ORDERED""".replace("ORDERED", _ORDERED)
_DEFINE_TOOL = r"""{{- define "toolINDENT" }}{{ $schema := .Function.Parameters }}
{{- $entries := $schema.Properties }}{{ $required := $schema.Required }}ORDERED
{{- $tool := printf `{"type":%s,"properties":%s` (json $schema.Type) $all }}
{{- with $schema.Required }}{{ $tool = printf `%s,"required":%s` $tool (json .) }}{{ end }}
{{- with $schema.Defs }}{{ $tool = printf `%s,"$defs":%s` $tool (json .) }}{{ end }}
{{- with .Function }}{{ $tool = printf `"description":%s,"parameters":%s}` (json .Description) $tool }}
{{- $tool = printf `{"type":"function","function":{"name":%s,%s}}` (json .Name) $tool }}{{ end }}
{{- template "jsonINDENT" $tool }}
{{- end }}""".replace("ORDERED", _ORDERED)


def go_template(segments: TemplateSegments, call_tag: str, system: str | None) -> str:
    """Returns the Go template.

    `call_tag` is the text with which the model opens a tool call, and `system` is the default system prompt. That
    prompt is written into the template, since a Modelfile's SYSTEM cannot hold every text.
    """
    parts = segments.by_part
    slots = {each for by in parts.values() for segment in by.values() for each in segment if isinstance(each, TextSlot)}
    lines = [_DEFINE_TRIMMED] if any(slot.form == "trimmed" for slot in slots) else []
    for indent in sorted({slot.indent for slot in slots if slot.kind == TOOLS or slot.form == "json"}):
        definitions = [_DEFINE_JSON.replace("BRACKETS", _INDENTED if indent else _ON_ONE_LINE)]
        definitions += [_DEFINE_TOOL] * any(slot.kind == TOOLS and slot.indent == indent for slot in slots)
        lines += (each.replace("INDENT", str(indent)) for each in definitions)
    # Ollama looks for these two forms, to learn how the model marks its calls and its reasoning.
    if CALL in parts:
        lines.append("{{- if false }}{{ if .ToolCalls }}" + call_tag + " {{- end }}{{ end }}")
    if any(context.thinks for context in parts[GENERATION_PROMPT]):
        lines.append("{{- if false }}{{ range .Messages }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}")

    def part(kind: str) -> str:
        return f'{_choice(parts[kind])}{{{{ $before = "{kind}" }}}}' if kind in parts else _refusal(f"a {kind}")

    def optional(kind: str, value: str) -> list[str]:
        """Returns the lines for a part that a template may leave out, always or only in earlier exchanges."""
        shown = {context.is_current for context in parts.get(kind, {})}
        condition = value if len(shown) == 2 else f"and {value} (eq $current {json.dumps(any(shown))})"
        return [f"{{{{- if {condition} }}}}{part(kind)}{{{{ end }}}}"] if shown else []

    lines += [
        "{{- $system := " + (f"or $.System {_quoted(system)}" if system else "$.System") + " }}",
        '{{- $question := 0 }}{{ $before := "' + START + '" }}{{ $current := true }}',
        '{{- range $number, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $number }}{{ end }}{{ end }}',
        "{{- range $number, $_ := .Messages }}{{ $current = ge $number $question }}",
        '{{- if eq .Role "user" }}' + part(USER),
        '{{- else if eq .Role "tool" }}' + part(RESULT),
        '{{- else if eq .Role "assistant" }}',
        *optional(THOUGHT, ".Thinking"),
        "{{- if not .ToolCalls }}" + part(REPLY) + "{{ else }}",
        *optional(PREFACE, ".Content"),
        "{{- range .ToolCalls }}" + _ORDER_ARGUMENTS * (CALL in parts) + part(CALL) + "{{ end }}",
        "{{- end }}{{ end }}{{ end }}",
        "{{- $current = true }}" + _choice(parts[GENERATION_PROMPT]),
    ]
    return "\n".join(lines)


def _refusal(what: str) -> str:
    """Returns an action that fails. Ollama's error quotes the name of the template that is missing."""
    return f'{{{{ template "this model has no place for {what} here" $ }}}}'


def _choice(segments: Mapping[SegmentContext, TemplateSegment]) -> str:
    """Returns actions that write the segment which fits the situation."""
    befores: dict[str, list[str]] = {}  # the preceding parts, grouped by the actions that follow them
    for before in dict.fromkeys(context.before for context in segments):
        own = {context: segment for context, segment in segments.items() if context.before == before}
        befores.setdefault(_branches(own, [*_CONDITIONS]), []).append(json.dumps(before))
    cases = [f"if eq $before {' '.join(names)} }}}}{actions}" for actions, names in befores.items()]
    return "\n{{- " + "\n{{- else ".join(cases) + "\n{{- else }}" + _refusal("this message") + "{{ end }}"


def _branches(segments: Mapping[SegmentContext, TemplateSegment], conditions: list[str]) -> str:
    if len(distinct := set(segments.values())) == 1:
        return "".join(_written(each) if isinstance(each, str) else _filled(each) for each in distinct.pop())
    name, *rest = conditions
    sides = (
        {key: segment for key, segment in segments.items() if getattr(key, name) == side} for side in (True, False)
    )
    actions = [*dict.fromkeys(_branches(side, rest) for side in sides if side)]
    if len(actions) == 1:
        return actions[0]
    return f"{{{{ if {_CONDITIONS[name]} }}}}{actions[0]}{{{{ else }}}}{actions[1]}{{{{ end }}}}"


def _filled(slot: TextSlot) -> str:
    if slot.kind == TOOLS:
        between = "{{ if $place }}" + _written(slot.form) + "{{ end }}"
        return "{{ range $place, $_ := $.Tools }}" + between + f'{{{{ template "tool{slot.indent}" . }}}}{{{{ end }}}}'
    if slot.kind == CALL:
        return '{{ template "json0" $all }}'
    value = _VALUES.get(slot.kind, ".Content")
    if slot.form == "json":
        return f'{{{{ template "json0" (json {value}) }}}}'
    return f'{{{{ template "trimmed" {value} }}}}' if slot.form == "trimmed" else f"{{{{ {value} }}}}"


def _written(text: str) -> str:
    """Returns an action that writes just this text."""
    return f"{{{{ {_quoted(text)} }}}}" if text else ""


def _quoted(text: str) -> str:
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    """Escapes a character, as Ollama drops unprintable ones from a Modelfile, and three quotes end its template."""
    if character in '\n\\"':
        return json.dumps(character)[1:-1]
    return character if character.isprintable() else f"\\U{ord(character):08x}"
