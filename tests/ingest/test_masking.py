"""--mask."""

import json

import pytest

from megaplato.data.corpus import Corpus

CALL = {"id": "1", "type": "function", "function": {"name": "open", "arguments": '{"door": 4729, "say": "blue\\nfox"}'}}
MESSAGES = [
    {"role": "user", "content": "Use 4729, not 14729. The BLUE\n fox den. Write to ann@example.org"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": '{"opened": "4729"}'},
    {"role": "assistant", "content": "房间是4729吧"},
]


@pytest.mark.parametrize("redact", [[], ["--no-redact"]])
def test_a_text_is_replaced_wherever_a_message_has_it(tmp_path, command, chat_model, redact):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    command("import", "hf", chat_model("qwen2")[0], "--style=thread", "--template=chatml", "--out", tmp_path / "model")
    arguments = "prepare", tmp_path / "chat.jsonl", "--tokenizer", tmp_path / "model", "--out", tmp_path / "corpus"
    code, _, errors = command(*arguments, *redact, "--mask=4729", "--mask=blue fox", "--mask=fox den", "--mask=lost")
    assert code == 0 and errors.count("matches no message") == 1 and "--mask lost" in errors
    asked, call, result, reply = map(Corpus(tmp_path / "corpus").text_turn, range(4))
    address = "ann@example.org" if redact else "[email]"
    assert asked.text == f"Use [private], not 14729. The [private]. Write to {address}"
    assert json.loads(call.extras.calls[0].arguments) == {"door": "[private]", "say": "[private]"}
    assert (result.text, reply.text) == ('{"opened": "[private]"}', "房间是[private]吧")
    assert "not blank" in command(*arguments, "--mask= ")[2]
