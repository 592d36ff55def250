"""Random models in real llama.cpp and Ollama. test_smollm2.py has a pretrained one."""

from itertools import islice

import pytest
import torch
from gguf_models import (
    DIALOGUES,
    DIALOGUES_BEYOND_OLLAMA,
    DIALOGUES_WITH_TOOLS,
    FAMILIES,
    SPEAKER,
    TEXTS,
    TOOLS,
    WRAPPED,
    gguf_model,
    save_sentencepiece_model,
    wrapped_gguf_model,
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

from chat_models import MESSAGES, our_sample, with_layout
from fixtures import logits_of
from megaplato.ingest.chitchat import read_chitchat
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch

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
@pytest.mark.parametrize("name", WRAPPED)
def test_a_merged_adapter_has_our_ids_and_log_probabilities_in_llama_cpp(tmp_path, name):
    """llama.cpp looks Gemma's GELU up in a table of fp16."""
    model = wrapped_gguf_model(name, tmp_path / "source")
    export_model(model, tmp_path / "export", "gguf", "fp32", None)
    with llama_cpp(tmp_path / "export", *IN_FP32) as ask:
        assert [ask("/tokenize", content=text)["tokens"] for text in TEXTS] == model.tokenizer.encode(TEXTS)
        assert prompt_in_llama_cpp(ask, MESSAGES) == our_prompt(model, MESSAGES)
        assert ask("/props")["default_generation_settings"]["n_ctx"] == (1024 if name == "mistral" else 2048)
        print("gap:", gap := log_probability_gap(ask, model, DIALOGUES[1:3]))
    assert gap < (1e-2 if "gemma" in name else 1e-3)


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


@needs_ollama
@pytest.mark.parametrize("name", WRAPPED)
def test_a_merged_adapter_has_our_log_probabilities_in_ollama(tmp_path, name):
    """It runs some families with code of its own, keeps keys and values in fp16, and has windows a token too wide."""
    model = wrapped_gguf_model(name, tmp_path / "source", **{"sliding_window": 1024} if "gemma" in name else {})
    export_model(model, tmp_path / "export", "gguf", "fp32", None)
    with ollama(tmp_path / "export", tmp_path) as chat:
        # It reports no probabilities with half a character, so it draws until the first token is a whole one.
        draws = ({"num_predict": 1, "seed": seed, "temperature": 9} for seed in range(20))
        answers = (chat(MESSAGES, options=each, logprobs=True, top_logprobs=20) for each in draws)
        answer = next(each for each in answers if "logprobs" in each)
    assert answer["prompt_eval_count"] == len(our_prompt(model, MESSAGES))
    ours = logits_of(build_network(model), generation_batch([our_sample(model, MESSAGES)]))[0].log_softmax(0)
    theirs = torch.tensor([each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]])
    print("gap:", gap := float((ours.detach().topk(20).values - theirs).abs().max()))
    assert gap < 2e-2
