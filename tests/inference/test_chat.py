import io
import json
import math
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fixtures import REFERENCE, random_model
from megaplato import Chatbot
from megaplato.config import SampleLayout
from megaplato.data.utterances import Utterance, next_turn
from megaplato.errors import UserError
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Responder
from megaplato.terminal import printable

MAIN = "import sys; sys.modules['deepspeed'] = None; from megaplato.cli import main; main()"


@pytest.fixture
def chat(command, monkeypatch):
    """The lines that a chat prints, and the samples that its model reads."""

    def run(model, lines, *options):
        seen, prompts = [], Responder._prompts
        with monkeypatch.context() as patch:
            patch.setattr(
                Responder, "_prompts", lambda *given: (found := prompts(*given), seen.append(found[0].sample))[0]
            )
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
            code, output, errors = command("chat", model, "--seed", 1, *options)
        assert code == 0, errors
        return output.splitlines(), seen

    return run


def test_any_line_gets_one_printable_line_and_deepspeed_is_not_imported(stored_as):
    lines = b"hello\n\n" + b"far too long " * 500 + "\n你好 🙂 </s>\n".encode() + b"\xff\x00\n"
    output = subprocess.check_output(
        [sys.executable, "-c", MAIN, "chat", stored_as(), "--device=cpu"], input=lines, timeout=120
    )
    assert output.count(b"\n") == 5 and not any(byte < 32 for byte in output.replace(b"\n", b""))


def test_a_terminal_has_history(stored_as):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", MAIN, "chat", stored_as(), "--device=cpu"], stdin=theirs, stdout=theirs
    ) as process:
        os.close(theirs)
        screen = b""
        for prompts, keys in enumerate([b"ferry\r", b"\x1b[A late\r", b"\x04"], 1):
            while screen.count(b"you> ") < prompts:
                screen += os.read(ours, 4096)
            os.write(ours, keys)
        assert process.wait(60) == 0 and b"you> ferry late" in screen and screen.count(b"bot> ") == 2


def test_help_imports_nothing_slow():
    script = "import sys, megaplato.cli.app; sys.exit(bool({'torch', 'numpy', 'duckdb', 'hydra'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_seed_repeats_a_chat(stored_as, chat):
    lines = ["hi", "and?"]
    assert chat(stored_as(), lines) == chat(stored_as(), lines) != chat(stored_as(), lines, "--seed", 2)


def test_undo_reset_and_candidates(stored_as, chat):
    (first, second), seen = chat(stored_as(), ["hi", "so"])
    output, again = chat(stored_as(), ["hi", "no", "/undo", "/what", "so", "/reset", "hi", "/candidates", "/quit", "x"])
    assert (output[0], output[2], output[3]) == (first, second, first) and again[2:] == seen[::-1]
    scores = [float(line.split()[0]) for line in output[4:]]
    assert len(scores) == 20 and scores == sorted(scores, reverse=True) and output[4].endswith(first)


def test_named_speakers_get_their_own_roles(stored_as, chat):
    _, (sample,) = chat(stored_as(), ["/add a", "/as Ben", "/add a", "/as you", "//"])
    ends = [at for at, token in enumerate(sample.tokens[: sample.prefix]) if token == 2]
    assert [sample.roles[at] for at in ends] == [1, 2, 1]


@pytest.mark.parametrize("room", [0, 20])
def test_a_persona_reaches_the_model_however_long_the_chat(stored_as, chat, corpus, room):
    _, seen = chat(stored_as(max_knowledge=room, max_context=48), ["so " * 99, *["and so"] * 6], "--persona", "i ski")
    for sample in seen:
        text = corpus.tokenizer.decode(sample.tokens[: sample.prefix])
        assert (
            text.endswith("i ski")
            if room
            else text.startswith("your persona: i ski so" if sample is seen[0] else "your")
        )
        assert (2 in sample.types) == bool(room) and sample.prefix <= 48 + room


def test_python(stored_as, chat):
    bot = Chatbot.load(str(stored_as()), device="cpu", seed=1)
    assert [printable(" ".join(bot.reply(["hi"]).split()))] == chat(stored_as(), ["hi"])[0]
    assert bot.reply("hi") == bot.reply([("Ann", "hi")], speaker="Bot") == bot.candidates(["hi"])[0].text
    chat_turns = [{"role": "system", "content": "ski"}, {"role": "user", "content": "hi"}]
    assert bot.reply(chat_turns) == bot.reply(["hi"], knowledge="ski", persona=None)
    with pytest.raises(TypeError, match="tuple"):
        bot.reply([["hi", "so"]])
    for mistake in {"repetition_penalty": 1.2}, {"topk": 3}:
        with pytest.raises(UserError, match=min(mistake)):
            Chatbot.load(stored_as(), device="cpu", **mistake)
    greedy = Chatbot.load(stored_as(), device="cpu", strategy="greedy", dtype="bf16")
    assert greedy.candidates(["yes", "so"]) != greedy.candidates(["no", "so"])
    with pytest.raises(UserError, match="at least one turn"):
        request_for([], None, (), ())


def test_self_chat_is_each_reply_in_turn(stored_as, command):
    code, output, _ = command("self-chat", stored_as(), "hi", "so", "--rounds", 2, "--seed", 3, "--json")
    texts, bot = (
        [json.loads(line)["text"] for line in output.splitlines()],
        Chatbot.load(stored_as(), device="cpu", seed=3),
    )
    assert code == 0 and len(texts) == 10 and texts[5] == "so"
    assert texts[6:] == [bot.reply(texts[5:stop]) for stop in range(6, 10)]


def test_generate_goes_on_from_the_last_message(stored_as, command, tmp_path):
    (tmp_path / "file").write_text("a __eou__ b __eou__ c __eou__\n")
    bot = Chatbot.load(stored_as(), device="cpu", strategy="greedy")
    for options, contexts in ((), ["a", "ab"]), (["--next"], ["abc"]):
        _, output, _ = command("generate", stored_as(), tmp_path / "file", "--strategy", "greedy", *options)
        assert [json.loads(line)["response"] for line in output.splitlines()] == [bot.reply([*c]) for c in contexts]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--strategy best", "strategy is 'best', and must be 'greedy'"),
        ("--strategy greedy --top-p 0.5", "belongs to the strategy topp"),
        ("--beams 2 --samples 3", "samples at random"),
        ("--temperature 0", "use the strategy greedy"),
        ("--samples 1000000", "at most 100,000"),
        ("--beams 100000", "at most 1,000"),
        ("--max-tokens 0", "at least 1"),
        ("--min-tokens 9 --max-tokens 5", "above max_tokens"),
        ("--device cuda:99", "no device cuda:99"),
        ("--dtype int8", "no dtype int8"),
        ("--ranker {}", "cannot rank"),
    ],
)
def test_mistakes(stored_as, command, options, complaint):
    code, _, errors = command("chat", stored_as(), *options.format(stored_as()).split())
    assert code == 1 and complaint in errors


def test_the_next_turn_is_another_speakers_though_roles_are_given(corpus):
    last = Utterance("c", Utterance("b", Utterance("a", None, "role 0", 0), "role 1", 1), "role 0", 0)
    sample = next_turn(last).fitted(SampleLayout(), corpus.tokenizer)
    assert [role for role, token in zip(sample.roles, sample.tokens, strict=True) if token == 2] == [1, 0, 1, 0]


@pytest.mark.parametrize("layout", [SampleLayout(max_context=40), SampleLayout(200, max_turns=15, style="plato")])
def test_knowledge_is_cut_but_never_lost(corpus, layout):
    sample = request_for(["so"] * 20, None, (), ["ski " * 40]).fitted(layout, corpus.tokenizer)
    assert (
        "ski" in corpus.tokenizer.decode(sample.tokens)
        and sample.prefix <= layout.max_context
        and max(sample.turns) < 16
    )


def test_a_diverged_evaluator_is_named(stored_as, corpus, command):
    evaluator = random_model(corpus.tokenizer, SampleLayout(), "coherence")
    path = stored_as("latent", replace(evaluator, weights=lambda name: evaluator.weights(name) * math.nan))
    for verb in "score", "generate":
        assert "not finite" in command(verb, path, REFERENCE / "stage1/input.tsv")[2]


def test_a_damaged_model_is_named(stored_as, command):
    (path := stored_as()).joinpath("weights-00001.safetensors").write_bytes(b"short")
    code, _, errors = command("chat", path)
    assert code == 1 and "is damaged" in errors


def test_a_callers_autocast_changes_no_reply(stored_as):
    bot, turns = Chatbot.load(stored_as(), device="cpu", strategy="greedy", min_tokens=4), ["how are you today? " * 8]
    expected = bot.candidates(turns)
    with torch.autocast("cpu"):
        assert bot.candidates(turns) == expected and "".join(bot.stream(turns)) == expected[0].text
