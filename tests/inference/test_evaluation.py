import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bots import Script, model_in, responder_of
from fixtures import REFERENCE, ROOT, knover_model, reference_json
from megaplato.data.corpus import Corpus
from megaplato.data.utterances import Utterance
from megaplato.evaluation import measures, text, tools
from megaplato.evaluation.dialogues import entries_in
from megaplato.evaluation.stop_words import STOP_WORDS
from megaplato.inference.loading import load
from megaplato.inference.scoring import scores
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare_files
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network
from megaplato.objectives.latent import latent_batch
from megaplato.objectives.prediction import target_log_probabilities
from megaplato.storage.model_folder import write_model
from megaplato.text.message import ToolCall
from megaplato.training.finetuning import examples, measuring
from tool_chats import chat_of, write_lines

EXPECTED = reference_json("metrics.json")


def test_platos_metrics():
    for case in EXPECTED["bleu"]:
        found = text.inflated_bleu(text.words_of(case["hypothesis"]), text.words_of(case["reference"]))
        assert found == pytest.approx(case["bleu_1_2"], abs=1e-6)
    replies = [*map(text.words_of, EXPECTED["hypotheses"])]
    within = [sum(text.distinct([reply], size) for reply in replies) / len(replies) for size in (1, 2)]
    pooled = [text.distinct(replies, size) for size in (1, 2)]
    assert within + pooled == pytest.approx(EXPECTED["distinct_intra1_intra2_inter1_inter2"], abs=1e-6)
    known = [text.words_of(" ".join(sentences)) for sentences in EXPECTED["knowledge"]]
    assert text.knowledge_overlap(replies, known, EXPECTED["stopwords_present"]) == pytest.approx(
        EXPECTED["knowledge_recall_precision_f1"]
    )


def test_our_stop_list_leaves_the_words_that_carry_knowledge():
    for sentence, content in ("She doesn't swim in the lake.", ["swim", "lake"]), ("我也养猫。", ["养", "猫"]):
        assert [word for word in text.words_of(sentence) if word not in STOP_WORDS] == content


def test_words():
    assert text.words_of("I ’ m well-off, don't go!") == ["i'm", "well-off", ",", "don't", "go", "!"]
    assert text.words_of("我有VIP卡。") == ["我", "有", "vip", "卡", "。"]
    assert text.bleu(["今天天气好"], ["今天天气差"], 1) == pytest.approx(80)


@pytest.fixture
def evaluate(tmp_path, command):
    def run(stored, file, *options, evaluator=None):
        write_model(replace(stored, evaluator=evaluator), tmp_path / "model")
        code, output, errors = command("evaluate", tmp_path / "model", file, "--json", *options)
        assert code == 0, errors
        return json.loads(output)

    return run


def test_a_generator(evaluate, command, tmp_path):
    file, expected = REFERENCE / "xl/input.tsv", reference_json("xl/expected.json")
    found = evaluate(knover_model("xl"), file, "--strategy", "greedy", "--max-tokens", 12)
    values = [value for row in expected["teacher_forced"]["token_logprobs"] for value in row]
    assert found["perplexity"] == pytest.approx(math.exp(-sum(values) / len(values)), rel=1e-4)
    replies = [text.words_of(result["best"]) for result in expected["decoding"]["greedy"]["results"]]
    assert found["distinct_1"] == text.distinct(replies, 1) and "knowledge_f1" in found
    code, output, _ = command("evaluate", tmp_path / "model", file, "--limit", 2)
    assert code == 0 and "2  samples" in output and "inflated" in output


def test_a_latent_models_perplexity_is_marginal(evaluate):
    stored, file = knover_model("latent"), REFERENCE / "latent/input.tsv"
    found = evaluate(stored, file, "--max-tokens", 3, evaluator=knover_model("nsp"))
    model, latents, total = build_network(stored), stored.spec.objective.latents, 0
    for entry in entries_in(DialogueFiles([file])):
        if entry.is_target:
            batch = latent_batch(
                [entry.utterance.sample(stored.spec.sample_layout, stored.tokenizer)] * latents, [], None, 0
            )
            states = objective_of(stored.spec).states(model, batch, 1, torch.eye(latents))
            total += target_log_probabilities(model, batch, states).view(latents, -1).double().sum(1).exp().mean().log()
    assert found["perplexity"] == pytest.approx(math.exp(-total.item() / found["tokens"]), rel=1e-5)
    assert found["posterior_perplexity"] != found["perplexity"] and "accuracy" in found and "recall_at_1" not in found


@pytest.mark.parametrize(
    ("true", "false", "accuracy", "recall"), [(0.9, 0.1, 1, 1), (0.9, 0.8, 0.5, 1), (0.4, 0.4, 0.5, 0)]
)
def test_selection_knows_true_replies_from_false(monkeypatch, true, false, accuracy, recall):
    """A reply is true if it repeats its context, and most of the pool reads alike."""
    pool = [
        Utterance(word, Utterance(word)) for word in ["a", "b", "c", "d", "e", "f", "g", "h", "i", "t"] + ["a"] * 30
    ]

    def coherences(_ranker, samples):
        return [true if each.tokens[: each.prefix] == each.tokens[each.prefix :] else false for each in samples]

    monkeypatch.setattr(measures, "coherences", coherences)
    found = measures.selection(load(knover_model("nsp"), "cpu", None), pool, pool, 0)
    assert found == {"accuracy": accuracy, "recall_at_1": recall}


def test_a_corpus_measures_as_its_files_do(evaluate, command, tmp_path):
    stored, file = knover_model("xl"), REFERENCE / "xl/input.tsv"
    options = "--strategy", "greedy", "--max-tokens", 3
    expected = evaluate(stored, file, *options)
    assert command("prepare", file, "--test", file, "--tokenizer", tmp_path / "model", "--out", tmp_path / "c")[0] == 0
    assert evaluate(stored, tmp_path / "c", *options) == pytest.approx(expected)


def test_a_corpus_with_nothing_held_out_says_so(command, tmp_path):
    model = ROOT / "tests/stored/1/run"
    (tmp_path / "chat").write_text("a __eou__ b __eou__\n")
    assert command("prepare", tmp_path / "chat", "--tokenizer", model, "--out", tmp_path / "c")[0] == 0
    for verb in "evaluate", "generate", "score":
        assert "has no test or validation samples" in command(verb, model, tmp_path / "c")[2]


def test_a_corpus_gives_each_reply_its_thread(command, tmp_path):
    model, file = ROOT / "tests/stored/1/run", tmp_path / "chats"
    file.write_text("a __eou__ b __eou__ c __eou__\nd __eou__ e __eou__\n")
    assert command("prepare", file, "--test", file, "--tokenizer", model, "--out", tmp_path / "c")[0] == 0
    first, second, third = (
        json.loads(line)["thread"] for line in command("generate", model, tmp_path / "c")[1].splitlines()
    )
    assert first == second != third and isinstance(first, str)


@pytest.mark.parametrize("verb", ["score", "generate", "evaluate"])
def test_repeated_ids_and_cycles_are_handled_as_prepare_does(command, tmp_path, verb):
    rows = [(1, 2, "a"), (2, 1, "b"), (2, 1, "other")]
    lines = (json.dumps({"thread": "t", "id": id_, "parent": parent, "text": text}) for id_, parent, text in rows)
    (tmp_path / "file").write_text("\n".join(lines))
    arguments = verb, ROOT / "tests/stored/1/run", tmp_path / "file"
    assert "--skip-malformed" in command(*arguments)[2]
    code, output, errors = command(*arguments, "--skip-malformed")
    assert code == 0 and "cycle" in errors
    assert output.split()[:2] == ["1", "samples"] if verb == "evaluate" else json.loads(output)["id"] == "2"


def test_measuring_several_splits_together_is_warned_of(command, tmp_path):
    for split in "train", "test":
        (tmp_path / f"dialogues_{split}.txt").write_text(f"a __eou__ {split} __eou__\n")
    model = ROOT / "tests/stored/1/run"
    assert "several splits (train, test)" in command("evaluate", model, tmp_path)[2]
    assert "splits" not in command("evaluate", model, tmp_path / "dialogues_test.txt")[2]


PLAIN = json.dumps({"messages": [{"role": role, "content": "Hello there"} for role in ("user", "assistant") * 2]})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def stored_bot(tmp_path_factory):
    """A model with tools and reasoning, and some chats as a file and as a corpus."""
    model, folder = model_in("qwen3"), tmp_path_factory.mktemp("bot")
    write_model(model, folder / "bot")
    chats = chat_of(0), chat_of(1, "Rome", thought="Say so."), chat_of(2, "Rome"), chat_of(3, tool="time"), PLAIN
    file = write_lines(folder / "chats.jsonl", chats)
    prepare_files(
        {"train": [file], "valid": [file]}, folder / "c", None, CorpusRecipe(ReadOptions(tokenizer=model.tokenizer))
    )
    return {"model": model, "folder": folder / "bot", "file": file, "corpus": Corpus(folder / "c")}


@pytest.fixture
def bot(stored_bot, monkeypatch, command):
    """The same, with a script for what the model writes."""
    script = Script(monkeypatch, stored_bot["model"].tokenizer)

    def run(verb, *arguments):
        code, output, errors = command(verb, stored_bot["folder"], *arguments)
        assert code == 0, errors
        return json.loads(output) if verb == "evaluate" else [*map(json.loads, output.splitlines())]

    return SimpleNamespace(**stored_bot, write=script.write, script=script, run=run)


def test_score_takes_calls_and_reasoning_as_training_does_and_no_result(bot):
    corpus, layout = bot.corpus, bot.model.spec.reading_layout
    samples = [corpus.sample(node, layout) for node in corpus.replies["valid"].tolist()]
    assert max(len(each.tokens) for each in samples) > bot.model.spec.sample_layout.longest
    expected = [each["token_logprobs"] for each in scores(load(bot.model, "cpu", "fp32"), samples)]
    from_file = bot.run("score", bot.file)
    assert from_file.pop(-2)["text"] == "Hello there"  # a user's turn
    for found in from_file, bot.run("score", corpus.folder):
        assert [each["token_logprobs"] for each in found] == [pytest.approx(each, abs=1e-4) for each in expected]
        assert found[0]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        assert found[3]["reasoning_content"] == "Say so." and "</think>" in found[3]["tokens"]


def test_evaluate_counts_right_tools_right_arguments_and_needless_calls(bot):
    bot.write(CALL)
    found = bot.run("evaluate", bot.file, "--json")
    expected = {"samples": 10, "call_samples": 4, "tool_accuracy": 0.75, "argument_accuracy": 0.25, "word_f1": 0}
    assert found.items() >= (expected | {"no_call_samples": 4, "false_call_rate": 1, "text_samples": 6}).items()
    assert "0.75  right tool(s), where the true reply calls one: 3 of 4" in measures.describe(found)
    bot.write("<think>\nHello there\n</think>\n\nIt is cold.")
    other = bot.run("evaluate", bot.corpus.folder, "--json", "--think")
    assert (other["tool_accuracy"], other["false_call_rate"], other["word_f1"]) == (0, 0, pytest.approx(100 * 4 / 6))


def test_evaluate_bounds_a_reply_at_twice_the_longest_true_one(bot, command, monkeypatch):
    monkeypatch.setattr(measures, "_LEAST_REPLY", 4)
    bot.write("so " * 999)
    samples = (bot.corpus.sample(node, bot.model.spec.reading_layout) for node in bot.corpus.replies["valid"].tolist())
    limit = 2 * max(len(each.targets) for each in samples)
    _, _, errors = command("evaluate", bot.folder, bot.corpus.folder)
    assert f"10 of the model's replies were cut off. --max-tokens raises the limit of {limit}." in errors


@pytest.mark.parametrize(
    ("written", "is_right"),
    [
        (['{"b": [1.0, 2]}', '{"y": "é", "x": 1}'], True),
        (['{"x": true, "y": "é"}', '{"b": [1, 2]}'], False),
        (['{"x": "1", "y": "é"}', '{"b": [1, 2]}'], False),
        (['{"x": 1, "y": "é"}', '{"b": [2, 1]}'], False),
        (['{"x": 1, "y": "é"}', '{"b": [1, 2]}', '{"b": [1, 2]}'], False),
    ],
)
def test_arguments_are_compared_as_json_values(written, is_right):
    true = [ToolCall("f", '{"x":1,"y":"\\u00e9"}', "1"), ToolCall("f", '{"b": [1, 2]}', "2")]
    calls = [ToolCall("f", each) for each in written]
    assert (tools.has_right_arguments(calls, true), tools.has_right_tools(calls, true)) == (is_right, len(calls) == 2)


def test_generate_gives_calls_and_reasoning_and_goes_on_after_a_result(bot, tmp_path):
    bot.write("<think>\nLook.\n</think>\n\n" + CALL)
    call, answer = bot.run("generate", write_lines(tmp_path / "a.jsonl", [chat_of(0)]), "--think")
    assert (call["response"], call["reasoning_content"], answer["last_turn"]) == ("", "Look.", "Cold")
    assert call["tool_calls"] == call["candidates"][0]["tool_calls"]
    assert call["tool_calls"][0]["function"] == call["reference_tool_calls"][0]["function"]
    chat = json.loads(chat_of(0))
    file = write_lines(
        tmp_path / "a.jsonl", [json.dumps(chat | {"messages": chat["messages"][:count]}) for count in (3, 2)]
    )
    assert len(bot.run("generate", file, "--next", "--think")) == 1
    assert bot.script.prompts[-1] == bot.script.prompts[1]


@pytest.mark.parametrize("verb", ["score", "generate", "evaluate"])
def test_what_a_model_cannot_take_is_left_out_and_counted(chat_model, command, tmp_path, verb):
    long = json.dumps({"messages": [{"role": "user", "content": "so " * 600}, {"role": "assistant", "content": "No"}]})
    file = write_lines(tmp_path / "chats.jsonl", [chat_of(0), long, PLAIN])
    options = "--target-speaker=assistant", *(["--max-tokens=1"] if verb != "score" else [])
    code, output, errors = command(verb, chat_model("qwen2")[1], file, *options)
    assert code == 0 and "2 reply(s) call a tool or follow a call, and are left out" in errors
    assert "1 of 3 replies are skipped" in errors and "limit of 512 tokens" in errors
    if verb == "evaluate":
        assert output.split()[:3] == ["2", "samples", "1"]
    else:
        assert ["skipped" in json.loads(line) for line in output.splitlines()] == [True, False, False]


def test_platos_layouts_never_take_a_result_for_a_users_turn(command, tmp_path):
    errors = command("score", ROOT / "tests/stored/1/run", write_lines(tmp_path / "a.jsonl", [chat_of(0)]))[2]
    assert "Every reply here calls a tool or follows a call" in errors


def test_finetunes_report_shows_and_counts_calls(bot):
    corpus, responder = bot.corpus, responder_of(bot.model, strategy="greedy")
    split = measuring.measured_split(corpus)
    bot.write(CALL)
    first, *_ = examples.shown_examples(corpus, split, bot.model, 10_000)
    written = examples.greedy_reply(responder, first)
    _, true, _, after = examples.describe_example(first, written, written)
    assert '({"city": "' in true and after == '  after:   weather({"city": "Oslo"})'
    calls, count = examples.call_examples(corpus, split, bot.model, 100_000)
    assert examples.count_right_calls(responder, calls) == {"checked": 4, "right_tools": 3, "right_arguments": 1}
    assert count == 4 and examples.call_examples(corpus, split, bot.model, 1) == ([], 4)
