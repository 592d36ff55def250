"""Small chats with tools, as lines in OpenAI's form."""

import json


def chat_of(number, city="Oslo", tool="weather", thought=None):
    """A question, a call with no text, its result and an answer."""
    call = {"id": "c", "type": "function", "function": {"name": tool, "arguments": json.dumps({"city": city})}}
    messages = [
        {"role": "user", "content": f"Is day {number} warm?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Cold"},
        {"role": "assistant", "content": "It is cold."} | ({"reasoning_content": thought} if thought else {}),
    ]
    offered = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "time")]
    return json.dumps({"messages": messages, "tools": offered})


def write_lines(path, lines):
    path.write_text("\n".join(lines))
    return path
