"""Hermes's way of writing tools into a chat's texts, in the tags <tools>, <tool_call> and <tool_response>.

The tags are one template's spelling. They are read as definitions, calls and results, so that the template of the model
that is trained can write those in its own way.
"""

import re
from typing import Any

from megaplato.ingest.formats.tools import as_tools, json_text
from megaplato.ingest.values import parsed

# An opening tag is not looked for inside a block, so that many unclosed ones take linear time.
_TOOLS = re.compile(r"(?s)<tools>\s*+([\[{](?:(?!<tools>).)*?)</tools>")
_CALL = re.compile(r"(?s)<tool_call>((?:(?!<tool_call>).)*?)(?:</tool_call>|\Z)")
_RESPONSE = re.compile(r"(?s)<tool_response>((?:(?!<tool_response>).)*?)</tool_response>")
_EXAMPLE = re.compile(r"(?s)<tool_call>\s*+\{(?:(?!<tool_call>).)*?</tool_call>")
_SENTENCE_ENDS = re.compile(r"(?<=\. )|(?<=\n)")
_ON_THE_FORMAT = re.compile(
    r"</?tool(s|_call|_response)>|pydantic model json schema|^# Tools$|You may call one or more f"
)


def without_tools(prompt: str) -> tuple[str, tuple[str, ...]]:
    """Returns a system prompt without its definitions and its sentences on the tags, and those definitions."""
    if not (found := _TOOLS.search(prompt)):
        return prompt, ()
    listed = parsed(found[1].strip())
    try:
        tools = as_tools(found[1].strip().splitlines() if isinstance(listed, str) else listed)
    except ValueError:  # the tags hold something else
        return prompt, ()
    sentences = _SENTENCE_ENDS.split(_EXAMPLE.sub("", prompt.replace(found[0], "\n")))
    rest = "".join(sentence for sentence in sentences if not _ON_THE_FORMAT.search(sentence))
    return rest.strip(), tools


def without_calls(text: str) -> tuple[str, list[str]]:
    """Returns a reply without its calls, and the JSON of each. A thought may speak of calls, and makes none."""
    thought, end, rest = text.rpartition("</think>")
    if not rest.rstrip().endswith("</tool_call>") and not re.search(r"(?m)^<tool_call>", rest):
        return text, []
    return thought + end + _CALL.sub("", rest), [call.strip() or "?" for call in _CALL.findall(rest)]


def results_in(text: Any) -> list[tuple[str | None, str]]:
    """Returns the tool's name, if given, and the text of each result in a turn that consists of nothing else."""
    if not isinstance(text, str) or "<tool_response>" not in text or _RESPONSE.sub("", text).strip():
        return []
    return [_result(said.strip()) for said in _RESPONSE.findall(text)]


def _result(text: str) -> tuple[str | None, str]:
    value = parsed(text)
    if not (isinstance(value, dict) and value.keys() == {"name", "content"} and isinstance(value["name"], str)):
        return None, text
    return value["name"], value["content"] if isinstance(value["content"], str) else json_text(value["content"])
