"""Random Llama 3, Qwen2 and Qwen3 models in real llama.cpp and Ollama. test_smollm2.py has a pretrained one."""

import pytest
from gguf_models import DIALOGUES, DIALOGUES_BEYOND_OLLAMA, FAMILIES, SPEAKER, TEXTS, gguf_model
from runners import (
    IN_FP32,
    llama_cpp,
    log_probability_gap,
    needs_llama_cpp,
    needs_ollama,
    ollama,
    our_prompt,
    prompt_in_llama_cpp,
)

from chat_models import MESSAGES, with_layout
from megaplato.interop.exporting.export import export_model

pytestmark = pytest.mark.hub

LAYOUTS = pytest.mark.parametrize("layout", [{}, {"labels": "names", "speaker": SPEAKER}], ids=["roles", "names"])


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
@pytest.mark.parametrize("family", FAMILIES)
@LAYOUTS
def test_llama_cpp_builds_the_prompt_of_training(tmp_path, family, layout):
    """Newer versions of Ollama pass enable_thinking to this same server."""
    model = with_layout(gguf_model(family, tmp_path / "source"), **layout)
    export_model(model, tmp_path / "export", "gguf", None, None)
    with llama_cpp(tmp_path / "export") as ask:
        for messages in DIALOGUES + DIALOGUES_BEYOND_OLLAMA:
            ours = our_prompt(model, messages)
            assert (
                prompt_in_llama_cpp(ask, messages) == ours == prompt_in_llama_cpp(ask, messages, enable_thinking=True)
            )
        if layout:
            assert prompt_in_llama_cpp(ask, MESSAGES, speaker="Bo") == our_prompt(model, MESSAGES, "Bo")
        forced = {"max_tokens": 3, "logit_bias": {model.tokenizer.encode(["a"])[0][0]: 100}}
        answer = ask(
            "/v1/chat/completions", messages=MESSAGES, chat_template_kwargs={"enable_thinking": True}, **forced
        )
        assert answer["choices"][0]["message"] == {"role": "assistant", "content": "aaa"}
        assert answer["usage"]["prompt_tokens"] == len(our_prompt(model, MESSAGES))
        ended = ask("/v1/chat/completions", messages=MESSAGES, logit_bias={model.tokenizer.closing: 100}, max_tokens=9)
        assert ended["choices"][0]["finish_reason"] == "stop" and ended["usage"]["completion_tokens"] == 1


@needs_ollama
@pytest.mark.parametrize("family", FAMILIES)
@LAYOUTS
def test_ollama_builds_the_prompt_of_training(tmp_path, family, layout):
    model = with_layout(gguf_model(family, tmp_path / "source"), **layout)
    export_model(model, tmp_path / "export", "gguf", None, None)
    with ollama(tmp_path / "export", tmp_path) as chat:
        for messages in DIALOGUES:
            ours = our_prompt(model, messages)
            assert (
                model.tokenizer.framed(chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"])
                == ours
            )
            assert chat(messages, options={"num_predict": 4, "temperature": 0})["prompt_eval_count"] == len(ours)
