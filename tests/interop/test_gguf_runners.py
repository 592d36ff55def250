"""Random Llama 3, Qwen2 and Qwen3 models in real llama.cpp and Ollama. test_smollm2.py has a pretrained one."""

from itertools import islice

import pytest
from gguf_models import (
    DIALOGUES,
    DIALOGUES_BEYOND_OLLAMA,
    DIALOGUES_WITH_TOOLS,
    FAMILIES,
    SPEAKER,
    TEXTS,
    TOOLS,
    gguf_model,
    save_sentencepiece_model,
)
from runners import (
    IN_FP32,
    ids_of,
    llama_cpp,
    log_probability_gap,
    needs_llama_cpp,
    needs_ollama,
    ollama,
    our_prompt,
    prompt_in_llama_cpp,
    prompt_in_ollama,
)

from chat_models import MESSAGES, with_layout
from megaplato.ingest.chitchat import read_chitchat
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face

pytestmark = pytest.mark.hub

SHORT = {"num_predict": 4, "temperature": 0}
GROUP = {"labels": "names", "speaker": SPEAKER}
CHATS = pytest.mark.parametrize(
    ("family", "template", "layout"),
    [
        ("llama", None, GROUP),
        ("qwen3", None, GROUP),
        ("llama", "llama3_2", {}),
        ("qwen2", "qwen2_5", {}),
        ("qwen2", "chatml", {}),
        ("qwen3", "qwen3", {}),
        ("qwen3", "qwen3", {"reasoning": True}),
    ],
)


def with_tools(template):
    """Llama 3's template takes one call at a time."""
    return {None: [], "llama3_2": DIALOGUES_WITH_TOOLS[:-1]}.get(template, DIALOGUES_WITH_TOOLS)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changed"), [*((family, {}) for family in FAMILIES), ("llama", {"attention_bias": True, "head_dim": 16})]
)
def test_ids_and_log_probabilities_equal_llama_cpps(tmp_path, family, changed):
    model = gguf_model(family, tmp_path / "source", **changed)
    export_model(model, tmp_path / "export", "gguf", "fp32", None)
    with llama_cpp(tmp_path / "export", *IN_FP32) as ask:
        assert [ask("/tokenize", content=text)["tokens"] for text in TEXTS] == model.tokenizer.encode(TEXTS)
        print("gap:", gap := log_probability_gap(ask, model, DIALOGUES))
    assert gap < 1e-3


@needs_llama_cpp
@pytest.mark.parametrize(
    ("template", "settings"),
    [
        ("mistral", {"legacy": True}),
        ("mistral", {"legacy": False, "as_json": True}),
        ("gemma", {"legacy": True, "tokenizer_class": "PreTrainedTokenizerFast"}),
        ("phi3", {"legacy": False}),
        (None, {"legacy": False}),
    ],
)
def test_a_sentencepiece_vocabulary_gives_our_ids_in_llama_cpp(tmp_path, template, settings):
    model = open_hugging_face(str(save_sentencepiece_model(tmp_path / "source", template, **settings)))
    export_model(model, tmp_path / "export", "gguf", "fp32", None)
    chats = [[{"role": "user", "content": message.text}] for message in islice(read_chitchat(), 300, 350)]
    with llama_cpp(tmp_path / "export", *IN_FP32) as ask:
        for messages in DIALOGUES + chats:
            assert prompt_in_llama_cpp(ask, messages) == our_prompt(model, messages)
        assert log_probability_gap(ask, model, DIALOGUES[:1]) < 1e-3


@needs_llama_cpp
@CHATS
def test_llama_cpp_builds_the_prompt_of_training(tmp_path, family, template, layout):
    """Newer versions of Ollama pass enable_thinking to this same server."""
    model = with_layout(gguf_model(family, tmp_path / "source", template=template), **layout)
    export_model(model, tmp_path / "export", "gguf", None, None)
    with llama_cpp(tmp_path / "export") as ask:
        assert ask("/props")["default_generation_settings"]["n_ctx"] == 2048
        for messages in DIALOGUES + DIALOGUES_BEYOND_OLLAMA:
            ours = our_prompt(model, messages)
            assert prompt_in_llama_cpp(ask, messages) == ours
            assert prompt_in_llama_cpp(ask, messages, enable_thinking=True) == ours
        for messages in with_tools(template):
            assert prompt_in_llama_cpp(ask, messages, TOOLS) == our_prompt(model, messages, tools=TOOLS)
        if template == "qwen3":
            thinks = not layout.get("reasoning")
            asked = {"thinking": True} if thinks else {"enable_thinking": False}
            assert prompt_in_llama_cpp(ask, MESSAGES, **asked) == our_prompt(model, MESSAGES, thinks=thinks)
        if "speaker" in layout:
            assert prompt_in_llama_cpp(ask, MESSAGES, speaker="Bo") == our_prompt(model, MESSAGES, "Bo")
        forced = {"max_tokens": 3, "logit_bias": {model.tokenizer.encode(["a"])[0][0]: 100}}
        answer = ask("/v1/chat/completions", messages=MESSAGES, **forced)
        assert answer["choices"][0]["message"] == {"role": "assistant", "content": "aaa"}
        assert answer["usage"]["prompt_tokens"] == len(our_prompt(model, MESSAGES))
        ended = ask("/v1/chat/completions", messages=MESSAGES, logit_bias={model.tokenizer.closing: 100}, max_tokens=9)
        assert ended["choices"][0]["finish_reason"] == "stop" and ended["usage"]["completion_tokens"] == 1


@needs_ollama
@CHATS
def test_ollama_builds_the_prompt_of_training(tmp_path, family, template, layout):
    model = with_layout(gguf_model(family, tmp_path / "source", template=template), **layout)
    export_model(model, tmp_path / "export", "gguf", None, None)
    with ollama(tmp_path / "export", tmp_path) as chat:
        for messages in DIALOGUES:
            ours = our_prompt(model, messages)
            assert ids_of(model, prompt_in_ollama(chat, messages)) == ours
            assert chat(messages, options=SHORT)["prompt_eval_count"] == len(ours)
        for messages in with_tools(template):
            ours = model.tokenizer.decode_reply(our_prompt(model, messages, tools=TOOLS))
            assert prompt_in_ollama(chat, messages, tools=TOOLS) == ours
        if layout.get("reasoning"):
            unthinking = prompt_in_ollama(chat, MESSAGES, think=False)
            assert ids_of(model, unthinking) == our_prompt(model, MESSAGES, thinks=False)
        if not template:
            with pytest.raises(OSError, match="does not support tools"):
                chat(MESSAGES, tools=TOOLS)
            with pytest.raises(OSError, match="no place for a call"):
                chat(DIALOGUES_WITH_TOOLS[1])
