"""Measures how often a model calls the right tools, with the right arguments."""

import json
from collections.abc import Sequence

from megaplato.data.utterances import Utterance
from megaplato.text.message import ToolCall

Calls = Sequence[ToolCall]


def has_right_tools(generated: Calls, true: Calls) -> bool:
    """Returns whether both call the same tools the same number of times, in any order."""
    return sorted(call.name for call in generated) == sorted(call.name for call in true)


def has_right_arguments(generated: Calls, true: Calls) -> bool:
    """Returns whether both make the same calls with the same arguments, in any order."""
    return sorted(map(_normal_form, generated)) == sorted(map(_normal_form, true))


def _normal_form(call: ToolCall) -> tuple[str, str]:
    """Returns a call's name and canonical JSON arguments, in which 1.0 equals 1, but true and "1" do not."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return call.name, json.dumps(json.loads(call.arguments, parse_float=number), sort_keys=True)


def tool_measures(generated: Sequence[Calls], replies: Sequence[Utterance]) -> dict[str, float]:
    """Compares the model's tool calls with the true ones, over the replies that are offered tools."""
    pairs = [(calls, reply.extras.calls) for calls, reply in zip(generated, replies, strict=True) if reply.tools]
    measures: dict[str, float] = {}
    if calling := [(calls, true) for calls, true in pairs if true]:
        measures["call_samples"] = len(calling)
        measures["tool_accuracy"] = sum(has_right_tools(*pair) for pair in calling) / len(calling)
        measures["argument_accuracy"] = sum(has_right_arguments(*pair) for pair in calling) / len(calling)
    if others := [calls for calls, true in pairs if not true]:
        measures["no_call_samples"] = len(others)
        measures["false_call_rate"] = sum(map(bool, others)) / len(others)
    return measures


def spelt_out(text: str, calls: Calls) -> str:
    """Formats a reply for display. Its tool calls come first, each as name(arguments)."""
    return " ".join(filter(None, [*(f"{call.name}({call.arguments})" for call in calls), text]))
