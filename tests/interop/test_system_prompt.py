"""A model's own system prompt, data.system, gives the same ids wherever the model runs."""

import pytest
from gguf_models import gguf_model
from runners import (
    ids_of,
    llama_cpp,
    needs_llama_cpp,
    needs_ollama,
    ollama,
    our_prompt,
    prompt_in_llama_cpp,
    prompt_in_ollama,
)
from transformers import AutoTokenizer

from chat_models import MESSAGES, with_layout
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face

SYSTEM = 'You are "Zq\'s" 小明 👩‍👧. {{ 1 }} {% raw %} {# ${x} """ \\n \\\n\tFROM x\r\n\x1b[0m\u2028 %s `end\\'
DIALOGUES = MESSAGES[1:], MESSAGES  # without a system prompt, and with their own
KINDS = pytest.mark.parametrize(
    ("family", "template", "layout"),
    [("qwen2", "qwen2_5", {}), ("llama", "llama3_2", {}), ("llama", "gemma", {}), ("llama", None, {"labels": "names"})],
)


def exported(folder, format_, family, template, layout):
    model = with_layout(gguf_model(family, folder / "source", template=template), system=SYSTEM, **layout)
    export_model(model, folder / "export", format_, None, None)
    return model


@KINDS
def test_transformers_gives_our_ids_and_an_import_has_the_prompt_again(tmp_path, family, template, layout):
    model = exported(tmp_path, "hf", family, template, layout)
    bare = with_layout(model, system=None)
    assert our_prompt(model, MESSAGES) == our_prompt(bare, MESSAGES)
    assert our_prompt(model, MESSAGES[1:]) == our_prompt(bare, [{"role": "system", "content": SYSTEM}, *MESSAGES[1:]])

    theirs, again = AutoTokenizer.from_pretrained(tmp_path / "export"), open_hugging_face(str(tmp_path / "export"))
    for messages in DIALOGUES:
        ids = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert ids == our_prompt(model, messages) == our_prompt(again, messages)
    assert our_prompt(with_layout(again, system=None), MESSAGES[1:]) == our_prompt(bare, MESSAGES[1:])
    assert "\x1b" not in (tmp_path / "export/chat_template.jinja").read_text()


@pytest.mark.hub
@needs_llama_cpp
@KINDS
def test_llama_cpp_gives_our_ids(tmp_path, family, template, layout):
    model = exported(tmp_path, "gguf", family, template, layout)
    with llama_cpp(tmp_path / "export") as ask:
        for messages in DIALOGUES:
            assert prompt_in_llama_cpp(ask, messages) == our_prompt(model, messages)


@pytest.mark.hub
@needs_ollama
@KINDS
def test_ollama_gives_our_ids(tmp_path, family, template, layout):
    model = exported(tmp_path, "gguf", family, template, layout)
    with ollama(tmp_path / "export", tmp_path) as chat:
        for messages in DIALOGUES:
            assert ids_of(model, prompt_in_ollama(chat, messages)) == our_prompt(model, messages)
