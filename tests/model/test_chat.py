import io
import subprocess
import sys

import pytest
import torch

from fixtures import knover_corpus, knover_model, logits_of, random_model, reference_json, samples_of
from megaplato.config import SampleLayout
from megaplato.data.batch import generation_batch
from megaplato.data.layout import Turn, lay_out
from megaplato.inference.chatbot import Chatbot
from megaplato.inference.decoding import sample_reply
from megaplato.model import folder
from megaplato.model.folder import read_model, write_model


@pytest.mark.parametrize("name", ["stage1", "xl"])
def test_greedy_replies_equal_knovers(name, tmp_path):
    stored = knover_model(name)
    samples = samples_of(knover_corpus(f"{name}/input.tsv", tmp_path / "corpus"), stored.spec.layout)
    results = reference_json(f"{name}/expected.json")["decoding"]["greedy"]["results"]
    for prompt, result in zip(samples, results, strict=True):
        pieces = sample_reply(stored.build(), stored.tokenizer, prompt, 1, 12, torch.Generator())
        assert pieces == [id_ for id_ in result["candidates"][0]["token_ids"][1:] if id_ != stored.tokenizer.closing]
        assert stored.tokenizer.decode(pieces) == result["best"]


@pytest.mark.parametrize("style", ["continuous", "relative"])
def test_cached_sampling_stays_in_the_top_k_of_the_training_pass(corpus, style):
    layout, tokenizer = SampleLayout(max_context=32, max_response=30, position_style=style), corpus.tokenizer
    model, history = random_model(tokenizer, layout, roles=4).build(), [Turn([300, 301]), Turn([302])]
    pieces = sample_reply(
        model, tokenizer, lay_out(history, Turn([]), [], layout, tokenizer), 3, 99, torch.Generator().manual_seed(0)
    )
    batch = generation_batch([lay_out(history, Turn(pieces), [], layout, tokenizer)])
    logits = logits_of(model, batch)
    logits[:, [tokenizer.unknown, tokenizer.mask]] = -torch.inf
    assert {*(logits > logits.gather(1, batch.targets.ids[:, None])).sum(1).tolist()} == {0, 1, 2}


@pytest.fixture
def model_path(corpus, tmp_path):
    write_model(random_model(corpus.tokenizer, SampleLayout(max_context=16, max_response=12)), tmp_path / "model")
    return tmp_path / "model"


def test_any_line_gets_one_printable_line_and_deepspeed_is_not_imported(model_path):
    lines = b"hello\n\n" + b"far too long " * 500 + "\n你好 🙂 </s>\n".encode() + b"\xff\x00\n"
    script = "import sys; sys.modules['deepspeed'] = None; from megaplato.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, "chat", model_path], input=lines, timeout=120)
    assert output.count(b"\n") == 5 and not any(byte < 32 for byte in output.replace(b"\n", b""))


def test_a_seed_repeats_a_chat(model_path, command, monkeypatch):
    def chat(seed):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hi\nand?\n")))
        return command("chat", model_path, "--seed", seed)

    assert chat(1) == chat(1) != chat(2)


def test_earlier_turns_are_read(model_path):
    bot = Chatbot(read_model(model_path), top_k=1, max_tokens=8, seed=0)
    assert bot.reply(["yes", "so"]) != bot.reply(["no", "so"])


def test_a_model_in_several_files_loads_as_it_was(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "FILE_BYTES", 20_000)
    stored = random_model(corpus.tokenizer, SampleLayout(max_knowledge=8), roles=3)
    write_model(stored, tmp_path / "model")
    loaded = read_model(tmp_path / "model")
    assert len([*tmp_path.glob("model/*.safetensors")]) > 3 and loaded.spec == stored.spec
    torch.testing.assert_close(loaded.build().state_dict(), stored.build().state_dict(), rtol=0, atol=0)


def test_a_damaged_model_is_named(model_path, command):
    (model_path / "weights-00001.safetensors").write_bytes(b"short")
    code, _, errors = command("chat", model_path)
    assert code == 1 and "is damaged" in errors
