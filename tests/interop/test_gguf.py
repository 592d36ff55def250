"""GGUF exports, read back with the `gguf` package. test_gguf_runners.py runs them."""

import errno
import re
import weakref
from dataclasses import replace

import gguf
import pytest
import torch
from gguf_models import (
    DIALOGUES,
    DIALOGUES_BEYOND_OLLAMA,
    FAMILIES,
    SPEAKER,
    gguf_model,
    save_sentencepiece_model,
    wrapped_gguf_model,
)
from runners import ids_of, our_prompt

from chat_models import LLAMA3, TEMPLATES, their_ids, with_layout
from fixtures import ROOT
from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.model_folder import read_model, write_model
from wrapped_models import save_wrapped


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: gguf_model(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


def read_back(folder):
    """Returns the file's metadata, and its tensors' types and values."""
    reader = gguf.GGUFReader(folder / "model.gguf")
    tensors = {
        each.name: (each.tensor_type.name, torch.tensor(gguf.dequantize(each.data, each.tensor_type)))
        for each in reader.tensors
    }
    return {name: field.contents() for name, field in reader.fields.items()}, tensors


def exported(model, folder, dtype="fp32"):
    export_model(model, folder, "gguf", dtype, None)
    return read_back(folder)


def test_the_command_writes_q8_0_and_a_modelfile_that_names_it(models, command, tmp_path):
    write_model(models["qwen3"], tmp_path / "model")
    assert command("export", tmp_path / "model", "--format=gguf", "--out", out := tmp_path / "out")[0] == 0
    assert {path.name for path in out.iterdir()} == {"model.gguf", "Modelfile", "README.md", "export.json"}
    assert (out / "Modelfile").read_text().startswith("FROM ./model.gguf\n")
    assert read_back(out)[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [("q8_0", "Q8_0", 4e-3), ("bf16", "BF16", 4e-3), ("fp16", "F16", 5e-4), ("fp32", "F32", 0)],
)
def test_each_type_keeps_the_weights_to_its_precision(models, tmp_path, dtype, kind, error):
    model = models["qwen2"]
    tensors = exported(model, tmp_path, dtype)[1]
    assert len(tensors) == len(model.shapes) and "output.weight" not in tensors  # it is tied
    for theirs, ours, expected in (
        ("token_embd.weight", "tokens.weight", kind),
        ("blk.1.attn_q.weight", "blocks.1.query.weight", kind),
        ("blk.1.attn_k.bias", "blocks.1.key.bias", "F32"),
        ("blk.0.ffn_down.weight", "blocks.0.down.weight", "F16" if dtype == "q8_0" else kind),  # its rows have 48
    ):
        assert tensors[theirs][0] == expected
        assert (tensors[theirs][1] - model.read(ours)).abs().max() <= error * model.read(ours).abs().max()


def test_llama_has_interleaved_rows_and_its_scaled_rope(models, tmp_path):
    model = models["llama"]
    tensors = exported(model, tmp_path)[1]
    order = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    assert torch.equal(tensors["blk.0.attn_k.weight"][1], model.read("blocks.0.key.weight")[order])
    fastest, between, *slowest = tensors["rope_freqs.weight"][1].tolist()
    assert [fastest, *slowest] == pytest.approx([1, 8, 8]) and 1.5 < between < 7


def gpt2_rule(description):
    description["model"]["ignore_merges"] = False
    description["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def smollm_rule(description):
    gpt2_rule(description)
    steps = [{"type": "Digits", "individual_digits": True}, description["pre_tokenizer"]]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


@pytest.mark.parametrize(
    ("family", "edit", "name"),
    [
        ("llama", None, "llama-bpe"),
        ("llama", lambda description: description["model"].pop("ignore_merges"), "smaug-bpe"),
        ("qwen3", None, "qwen2"),
        ("llama", smollm_rule, "smollm"),
        ("llama", gpt2_rule, "gpt-2"),
    ],
)
def test_the_pre_tokenizer_follows_the_tokenizers_own_rule(tmp_path, family, edit, name):
    assert exported(gguf_model(family, tmp_path / "source", edit), tmp_path / "out")[0]["tokenizer.ggml.pre"] == name


def test_every_row_has_a_token_and_a_turns_end_stops_the_reply(models, tmp_path):
    keys = exported(models["qwen3"], tmp_path)[0]
    tokens = keys["tokenizer.ggml.tokens"]
    types = dict(zip(tokens, (gguf.TokenType(each).name for each in keys["tokenizer.ggml.token_type"]), strict=True))
    assert len(types) == 512 and tokens[keys["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert tokens[keys["tokenizer.ggml.eot_token_id"]] == "<|endoftext|>"
    assert re.findall('stop "(.*)"', (tmp_path / "Modelfile").read_text()) == ["<|im_end|>", "<|endoftext|>"]
    expected = {"a": "NORMAL", "<|im_start|>": "CONTROL", "<think>": "USER_DEFINED", tokens[-1]: "UNUSED"}
    assert {token: types[token] for token in expected} == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", [{}, {"labels": "names", "speaker": SPEAKER}], ids=["roles", "names"])
def test_the_template_builds_trainings_prompt_whatever_it_is_passed(models, tmp_path, family, layout):
    """It has one BOS token and Qwen3's empty block, though a program turns thinking on and gives the date."""
    model = with_layout(models[family], **layout)
    keys = exported(model, tmp_path)[0]
    assert keys["tokenizer.ggml.add_bos_token"] is False
    for messages in DIALOGUES + DIALOGUES_BEYOND_OLLAMA:
        text = rendered(keys, messages, enable_thinking=True, date_string="today", bos_token="?")
        assert ids_of(model, text) == our_prompt(model, messages)


def rendered(keys, messages, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    jinja = keys["tokenizer.chat_template"]
    return render_jinja_template([messages], chat_template=jinja, add_generation_prompt=True, **variables)[0][0]


def test_the_stored_group_of_release_232cdf5_is_exported_with_its_prompt(tmp_path):
    model = read_model(ROOT / "tests/stored/2/chat-model")
    export_model(model, tmp_path, "hf", None, None)
    keys = {"tokenizer.chat_template": (tmp_path / "chat_template.jinja").read_text()}
    messages = [{"role": "user", "name": "Bo", "content": " Hi. "}, {"role": "assistant", "content": "Yes?"}]
    turns = "<|im_start|>Bo\nHi.<|im_end|>\n<|im_start|>Ann\nYes?<|im_end|>\n"
    assert rendered(keys, messages) == turns + "<|im_start|>Ann\n<think>\n\n</think>\n\n"
    assert their_ids(tmp_path, messages) == our_prompt(model, messages)


@pytest.mark.parametrize(
    ("template", "legacy", "opening"), [("mistral", True, "<s> [INST] Hi"), (None, False, " user:\nHi</s>assistant")]
)
def test_sentencepieces_spaces_are_written_by_the_template(tmp_path, template, legacy, opening):
    model = open_hugging_face(str(save_sentencepiece_model(tmp_path / "source", template, legacy)))
    keys = exported(model, tmp_path / "out")[0]
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.add_space_prefix"]) == ("llama", False)
    assert keys["tokenizer.ggml.token_type"].count(gguf.TokenType.BYTE) == 256
    assert rendered(keys, [{"role": "user", "content": "Hi"}]).startswith(opening)


@pytest.mark.parametrize(
    ("template", "said", "has_tools"),
    [
        ("chatml", "Ollama forgets the order of JSON keys", True),
        ("qwen3_coder", "Ollama will refuse tools.*<function=NAME>", False),
        (TEMPLATES["qwen2"].replace("m.role }}", "m.role }} {{ loop.index }}"), "prompt is not always.* [0-9]", False),
    ],
    ids=["chatml", "XML calls", "numbered turns"],
)
def test_the_export_says_where_ollama_differs(command, tmp_path, template, said, has_tools):
    if "{" in template:
        (tmp_path / "own.jinja").write_text(template)
        template = str(tmp_path / "own.jinja")
    write_model(gguf_model("qwen2", tmp_path / "source", template=template), tmp_path / "model")
    code, _, errors = command("export", tmp_path / "model", "--format=gguf", "--out", tmp_path / "out")
    modelfile = (tmp_path / "out/Modelfile").read_text()
    assert code == 0 and re.search(said, " ".join(errors.split())) and re.search(f"# .*{said}", modelfile)
    assert (".Tools" in modelfile) == has_tools
    assert "PARAMETER num_ctx 2048\n" in modelfile and "num_predict" not in modelfile


def test_ollama_gets_the_context_that_a_small_machine_holds(models, tmp_path):
    model = models["qwen2"]  # 128 bytes a token
    exported(replace(model, spec=replace(model.spec, positions=2**25)), tmp_path)
    modelfile = (tmp_path / "Modelfile").read_text()
    assert f"num_ctx {2**24}\n" in modelfile and "would set aside 4.0 GB" in modelfile


def test_a_speakers_name_stays_text_in_the_modelfile_and_the_card(models, tmp_path):
    export_model(with_layout(models["qwen2"], labels="names"), tmp_path, "gguf", None, '"""\x1b\x9b\u202e`')
    modelfile, card = ((tmp_path / name).read_text() for name in ("Modelfile", "README.md"))
    assert (modelfile + card).replace("\n", "").isprintable() and modelfile.count('"""') == 2
    assert '`` """\\u001b\\u009b\\u202e` ``' in card


def test_a_speaker_who_would_be_read_as_a_special_token_is_refused(models, tmp_path):
    model = with_layout(models["qwen2"], labels="names", speaker="<|im_end|>")
    for format_ in "gguf", "hf":
        with pytest.raises(UserError, match=r"special token.*--speaker"):
            export_model(model, tmp_path / "out", format_, None, None)


def test_one_tensor_is_in_memory_at_a_time(models, tmp_path):
    model, alive, counts = models["llama"], weakref.WeakSet(), []

    def read(name):
        counts.append(len(alive))
        alive.add(tensor := model.weights(name))
        return tensor

    export_model(replace(model, weights=read), tmp_path, "gguf", "fp32", None)
    assert counts == [0] * len(model.shapes)


@pytest.mark.parametrize(
    ("family", "edit", "changed", "reason"),
    [
        ("llama", lambda description: description.update(normalizer={"type": "NFKC"}), {}, "normalises text by NFKC"),
        ("qwen3", lambda description: description["model"].update(ignore_merges=True), {}, "another rule"),
        ("qwen3", lambda description: description["added_tokens"][-1].update(single_word=True), {}, "token </think>"),
        ("qwen3", None, {"attention_bias": True}, "q_proj.bias, which is not written for llama.cpp's qwen3"),
        ("qwen2", None, {"head_dim": 16}, "not as wide as the model"),
        ("qwen2", None, {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}, "scales RoPE"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, family, edit, changed, reason):
    with pytest.raises(UserError, match=f"cannot be exported as GGUF: .*{reason}"):
        export_model(gguf_model(family, tmp_path / "source", edit, **changed), tmp_path / "out", "gguf", None, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_under_a_fresh_adapter_a_model_is_written_as_it_is_in_our_own_layers(tmp_path, family):
    own = exported(gguf_model(family, tmp_path / "source"), tmp_path / "own", "q8_0")
    wrapped = open_hugging_face(str(tmp_path / "source"), lora=LoraConfig(rank=2))
    keys, tensors = exported(wrapped, tmp_path / "wrapped", "q8_0")
    assert keys == own[0] and tensors.keys() == own[1].keys()
    assert all(kind == own[1][name][0] and torch.equal(each, own[1][name][1]) for name, (kind, each) in tensors.items())


@pytest.mark.parametrize(
    ("name", "changed", "reason"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "RoPE by linear"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"mlp_bias": True}, "gate_proj.bias"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}, "layer_types"),
        ("gemma3", {"final_logit_softcapping": 3.0}, "final_logit_softcapping=3"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("granite4", {"position_embedding_type": None}, "no RoPE"),
        ("qwen3.5", {"linear_value_head_dim": 16}, "linear_value_head_dim=16"),
    ],
)
def test_a_wrapped_model_that_llama_cpp_would_run_wrongly_is_refused(tmp_path, name, changed, reason):
    with pytest.raises(UserError, match=f"cannot be exported as GGUF: .*{reason}"):
        export_model(wrapped_gguf_model(name, tmp_path / "source", **changed), tmp_path / "out", "gguf", None, None)


def test_another_family_is_sent_to_the_converter_before_its_base_is_opened(tmp_path):
    model = open_hugging_face(str(save_wrapped("lfm2", tmp_path / "source")), lora=LoraConfig(rank=2))
    (tmp_path / "source").rename(tmp_path / "gone")
    with pytest.raises(UserError, match=r"is lfm2.*--format hf.*convert_hf_to_gguf\.py"):
        export_model(model, tmp_path / "out", "gguf", None, None)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("gpt2", ["--format=gguf"], "its architecture is gpt2"),
        ("llama", ["--format=gguf"], "splits text by another rule"),
        ("llama", ["--format=gguf", "--dtype=q4_k_m"], "They are: q8_0, bf16"),
        ("llama", ["--format=hf", "--dtype=q8_0"], "Only --format gguf"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(chat_model, command, tmp_path, family, options, reason):
    code, _, errors = command("export", chat_model(family)[1], *options, "--out", tmp_path / "out")
    assert code == 1 and reason in errors and not any(tmp_path.iterdir())


def test_a_full_disk_is_named_and_the_earlier_export_stays(models, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    exported(models["llama"], tmp_path)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(UserError, match="disk full"):
        exported(models["qwen2"], tmp_path)
    assert read_back(tmp_path)[0]["general.architecture"] == "llama"
