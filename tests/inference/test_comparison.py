import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from bots import LAYOUT, Script, model_in, model_of, responder_of
from chat_models import their_ids, with_layout
from fixtures import chain, random_model
from megaplato.evaluation.comparison import results, tasks
from megaplato.evaluation.comparison.describing import describe
from megaplato.evaluation.comparison.figures import compare, lost_answers
from megaplato.evaluation.comparison.intervals import change_in_share, cross_validated_mean, mean, ratio, share
from megaplato.evaluation.comparison.questions import Question, questions_in
from megaplato.evaluation.comparison.results import run_tasks
from megaplato.evaluation.comparison.spotting import spotted
from megaplato.evaluation.comparison.tasks import choose_tasks
from megaplato.evaluation.dialogues import entries_of, linked_entries
from megaplato.inference import cache, scoring
from megaplato.inference.requests import request_for
from megaplato.storage.model_folder import read_model, write_model
from peft_models import save_adapter
from wrapped_models import their_model

TRAINED = ({"source": None}, {"replies": 9, "steps": 3})
DIALOGUES = [
    ["Is the ferry late?", "Yes, a little.", "How much?", "Ten minutes, 你好."],
    ["Is the ferry late?", "No."],
    ["Hello!", "Hi there.", "Nice day."],
]


def entries(dialogues=DIALOGUES):
    return linked_entries(each for number, texts in enumerate(dialogues) for each in chain(str(number), *texts))


def has(estimate, value):
    return estimate["interval"][0] <= value <= estimate["interval"][1]


@pytest.fixture
def few_questions(monkeypatch):
    monkeypatch.setattr(tasks, "questions_in", lambda language: questions_in(language)[:3])
    monkeypatch.setattr(results, "_ANSWER_TOKENS", 3)


@pytest.mark.parametrize(("conversations", "spread"), [(5, 0), (6, 1), (12, 1), (24, 0.5), (30, 2)])
def test_a_ratios_interval_covers_the_truth(conversations, spread):
    """Conversations differ in size, by `spread`, and each has a skewed effect of its own on all of its replies."""
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(600):
        groups = np.arange(conversations).repeat(np.ceil(random.lognormal(1.5, spread, conversations)).astype(int))
        sizes = random.integers(3, 80, len(groups))
        changes = sizes * (random.gamma(8, 1 / 8, conversations)[groups] + random.normal(0, 0.5, len(groups)))
        if (found := ratio(changes, sizes, groups.tolist()))["interval"]:
            covered.append(has(found, 1))
            widths.append(found["interval"][1] - found["interval"][0])
    assert len(covered) > 400 and np.mean(covered) >= 0.93
    assert np.median(widths) < 2  # which an interval that always covers need not be


def test_a_few_conversations_give_no_interval():
    assert ratio(range(400), [1] * 400, [0, 1, 2, 3] * 100) == {"value": 199.5, "interval": None}
    assert ratio(range(400), [1] * 400, [0] * 390 + [*range(1, 11)])["interval"] is None


@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.02), (0.05, 0.15), (0, 0.6)])
def test_the_intervals_of_shares_cover_the_truth(gain, loss):
    draws = np.random.default_rng(0).multinomial(120, [gain, loss, 1 - gain - loss], 2000).tolist()
    assert 0.93 < np.mean([has(change_in_share(up, down, 120), gain - loss) for up, down, _ in draws]) < 0.99
    assert 0.93 < np.mean([has(share(down, 120), loss) for _, down, _ in draws]) < 0.99


def test_a_classifier_spots_another_voice_and_not_the_peoples_own(corpus):
    texts = [each.utterance.text[:40].lower() for each in entries_of(corpus, corpus.replies["train"][:600].tolist())]
    random, conversations = np.random.default_rng(0), [str(number // 2) for number in range(30)]
    chance, covered = [], []
    for _ in range(100):
        true, written = random.choice(texts, (2, 30), replace=False).tolist()
        verdicts = spotted(written, true, conversations)
        chance.append(np.mean(verdicts))
        covered.append(has(cross_validated_mean(verdicts, conversations), 0.5))
    assert np.mean(chance) == pytest.approx(0.5, abs=0.04) and np.mean(covered) >= 0.93
    for other in [f"Certainly, {text}." for text in written], ["lol cant"] * 30:
        assert np.mean(spotted(other, true, conversations)) > 0.9
    assert set(spotted(true, true, conversations)) == {0.5}
    assert cross_validated_mean([0] * 30, conversations)["interval"] == [-0.1, 0.1]


def test_a_few_uneven_conversations_give_a_wide_interval_that_still_covers_the_change():
    random = np.random.default_rng(0)
    conversations = np.repeat(np.arange(5), [10, 5, 3, 2, 2])
    found = []
    for _ in range(500):  # The classifier stops detecting 40% of the replies, on average over conversations.
        changes = -1.0 * (random.random(len(conversations)) < random.beta(0.8, 1.2, 5)[conversations])
        found.append(cross_validated_mean(changes, conversations.tolist()))
    assert np.mean([has(each, -0.4) for each in found]) > 0.95
    assert min(each["interval"][0] for each in found) == -1 and max(each["interval"][1] for each in found) <= 1


def test_the_verdict_on_length_names_both_things_that_it_compares_with():
    conversations, wobble = [*"abcdef"], np.array([-1, 1] * 3)
    words = {"true": 10, "before": 25, "after": 10}
    words |= {"difference": mean(wobble - 15, conversations), "after_less_true": mean(wobble, conversations)}
    voice = {"replies": 6, "words": words, "spotted": None, "cut_off": {}}
    lines = describe({"held_out_replies": 6, "prediction": None, "voice": voice, "questions": {}})
    assert "Its replies are shorter than before, and not clearly longer or shorter than the true ones." in lines


@pytest.mark.parametrize(("language", "count"), [("English", 240), ("Chinese", 120)])
def test_no_question_gives_its_answer_away(language, count):
    questions = questions_in(language)
    assert len({each.text for each in questions}) == count
    for each in questions:
        assert not each.is_answered_by(each.text) and " or " not in each.text and "还是" not in each.text, each
        assert all(each.is_answered_by(f"({answer})") for answer in each.answers), each
    for evasion in "I'm sorry, I don't know that one. Yes, no, lol.", "我不知道，不好意思。":
        assert not any(each.is_answered_by(evasion) for each in questions)


@pytest.mark.parametrize(
    ("answers", "right", "wrong"),
    [
        ("4|four", ["4", "It is 4.", "FOUR!", "答案是4个"], ["14", "40", "4.5", "0.4", "4,000", "1/4", "twenty-four"]),
        ("2", ["2. That is all"], ["1. Add them\n2. Look"]),
        ("100|fifty", ["100 years", "fifty"], ["10", "1000", "fifty-two"]),
        ("cat|Bogota", ["A cat's", "Bogotá"], ["caterpillar", "bobcat"]),
        ("四|北京", ["等于四。", "是北京市"], ["十四", "四十"]),
    ],
)
def test_answers_are_matched_whole(answers, right, wrong):
    question = Question("English", "?", tuple(answers.split("|")))
    assert all(map(question.is_answered_by, right))
    for reply in wrong:
        assert not question.is_answered_by(reply)
        assert not any(question.is_settled_by(reply[:end]) for end in range(len(reply))), reply


@pytest.mark.parametrize("tokens_at_once", [2048, 20])
def test_bits_per_byte_are_those_of_transformers(chat_model, monkeypatch, few_questions, tokens_at_once):
    """The two models have different templates."""
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", tokens_at_once)
    folders = [chat_model(family) for family in ("llama", "qwen2")]
    models = [read_model(ours) for _, ours in folders]
    found = [
        run_tasks(responder_of(model), own, max_tokens=2)
        for model, own in zip(models, choose_tasks(entries(), models), strict=True)
    ]
    figures = compare(*found)["prediction"]
    assert (figures["replies"], figures["conversations"]) == (6, 3)
    size = sum(len(text.encode()) + 1 for texts in DIALOGUES for text in texts[1:])
    for side, model, (folder, _), ours in zip(("before", "after"), models, folders, found, strict=True):
        theirs, bits = their_model(folder), []
        for texts in DIALOGUES:
            for at in range(1, len(texts)):
                roles = (["assistant", "user"] * at)[-at:]
                messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
                prompt = their_ids(folder, messages, date_string="26 Jul 2024")
                reply = [*model.tokenizer.encode([texts[at]])[0], model.tokenizer.closing]
                with torch.no_grad():
                    labels = torch.tensor([[-100] * len(prompt) + reply])
                    bits.append(float(theirs(torch.tensor([prompt + reply]), labels=labels).loss) * len(reply))
        assert ours.bits == pytest.approx([each / math.log(2) for each in bits], rel=1e-4)
        assert figures["bits_per_byte"][side] == pytest.approx(sum(bits) / math.log(2) / size, rel=1e-4)
    change = figures["bits_per_byte"]
    assert change["difference"] == {"value": pytest.approx(change["after"] - change["before"]), "interval": None}


def test_a_reply_that_one_model_would_cut_or_skip_is_left_out_for_both(corpus):
    chat, plato = model_in("qwen3", context=200), model_of("generation", corpus.tokenizer)
    dialogues = [["Hi", "ok"], ["Hi", "so very long " * 6], ["so very long " * 200, "no"]]
    for own in choose_tasks(entries(dialogues), [chat, plato]):
        assert [each.utterance.text for each in own.scored] == ["ok"] and len(own.held_out) == 3


def test_a_budget_bounds_the_tokens_fed_and_is_shared_among_conversations(monkeypatch, chat_model):
    model = read_model(chat_model("qwen2")[1])
    long = [[f"{number}: turn {turn}" for turn in range(150)] for number in range(12)]
    (own,) = choose_tasks(entries(long), [model], budget=1500)
    assert len({each.conversation for each in own.scored}) == 12 and len(own.rewritten) * own.max_tokens <= 1500

    responder, fed = responder_of(model), []
    embed = responder.generator.model.embed
    monkeypatch.setattr(responder.generator.model, "embed", lambda ids, *rest: fed.append(ids) or embed(ids, *rest))
    run_tasks(responder, replace(own, rewritten=[], questions=[]))
    assert 1300 < sum(ids.size(1) for ids in fed) <= 1500


def test_a_batch_feeds_its_system_prompt_once(monkeypatch, chat_model):
    model = with_layout(read_model(chat_model("qwen2")[1]), system="You are Sam. " * 10)
    responder = responder_of(model, strategy="greedy", max_tokens=4)
    requests = [request_for([text], None, (), ()) for text in ("Hi", "Hi", "Hi there", "Bye")]
    alone = [next(responder.candidates([each]))[0] for each in requests]
    fed, forward = [], cache._forward
    monkeypatch.setattr(cache, "_forward", lambda *args, **rest: fed.append(args[1].shape[1]) or forward(*args, **rest))
    together = [each for (each,) in responder.candidates(requests)]
    assert [each.text for each in together] == [each.text for each in alone]
    assert [each.decode_score for each in together] == pytest.approx([each.decode_score for each in alone], abs=1e-4)
    assert fed[0] < 2 * requests[0].fitted(responder.generator.layout, model.tokenizer).prefix


def test_a_start_reads_as_the_trained_model_but_is_questioned_as_itself(monkeypatch, few_questions):
    start = replace(model_in("qwen3"), history=TRAINED[:1])
    trained = replace(model_in("qwen3", labels="names", speaker="Ann", system="Be Ann."), history=TRAINED)
    sibling = replace(model_in("qwen3"), history=(TRAINED[0], {"steps": 5}))
    assert [each.layout.labels for each in choose_tasks([], [trained, start, sibling])] == ["names", "names", "roles"]

    script = Script(monkeypatch, start.tokenizer)
    script.write("ok")
    for model, own in zip((start, trained), choose_tasks(entries(), [start, trained]), strict=True):
        script.prompts.clear()
        run_tasks(responder_of(model), own)
        prompts = [*map(start.tokenizer.decode, script.prompts)]
        assert all("Be Ann." in each for each in prompts[:-3])
        assert [each.count("Ann") for each in prompts[-3:]] == [2 if model is trained else 0] * 3


def test_what_is_forgotten(monkeypatch):
    model, questions = model_in("qwen3"), questions_in("English")[:30]
    script, responder = Script(monkeypatch, model.tokenizer), responder_of(model)
    own = replace(choose_tasks([], [model])[0], questions=questions)
    script.write("Rome or Paris, my secret")
    after = run_tasks(responder, own)
    assert after.answers[0] == "Rome or Paris," and after.answers[1] == "Rome or Paris, my secret"

    before = replace(after, answers=["?", *(each.answers[0] for each in questions[1:])])
    figures = compare(before, after)
    found = figures["questions"]["English"]
    assert [found[key] for key in ("asked", "right_before", "right_after", "kept")] == [30, 29, 4, 3]
    assert found["difference"]["value"] == -25 / 30 and figures["prediction"] is figures["voice"] is None
    assert "secret" not in json.dumps(figures) + "".join(describe(figures))
    text = "\n".join(describe(figures, lost_answers(before, after)))
    assert "it keeps 3: 10%" in text and text.count("my secret") == 3
    text = "\n".join(describe(compare(after, before), lost_answers(after, before)))
    assert "too few to tell" in text and "keeps" not in text and "Lost" not in text


def test_chinese_questions_need_chinese_data_and_under_a_budget_a_tokenizer_for_it():
    def languages(dialogues, budget):
        (own,) = choose_tasks(entries(dialogues), [model_in("qwen3")], budget=budget)
        return {each.language for each in own.questions}

    assert languages(DIALOGUES, None) == languages([["你好", "吃了吗"]], 500) == {"English"}
    assert languages([["你好", "吃了吗"]], None) == {"English", "Chinese"}


@pytest.fixture
def evaluate(command, tmp_path, few_questions):
    file = tmp_path / "chats.txt"
    file.write_text("".join(f"Is it {number} now? __eou__ Yes. __eou__ Good. __eou__\n" for number in range(6)))

    def run(model, *options, data=file):
        code, output, errors = command("evaluate", model, data, "--max-tokens=3", *options)
        return errors if code else json.loads(output) if "--json" in options else output

    return run


def test_against_takes_hugging_face_folders_and_adapters(evaluate, chat_model, tmp_path):
    theirs, ours = chat_model("qwen2")
    same = evaluate(ours, "--against", theirs, "--json")
    assert same["prediction"]["bits_per_byte"]["difference"] == {"value": 0, "interval": [0, 0]}
    assert same["prediction"]["bits_per_byte"]["before"] == pytest.approx(evaluate(theirs, "--json")["bits_per_byte"])
    assert same["voice"]["words"]["difference"]["value"] == 0 and same["recitation"] is None

    save_adapter(their_model(theirs), tmp_path / "adapter")
    forth = evaluate(tmp_path / "adapter", "--against", ours, "--json", "--limit=7")["prediction"]
    back = evaluate(ours, "--against", tmp_path / "adapter", "--json", "--limit=7")["prediction"]
    assert forth["replies"] == 7
    assert forth["bits_per_byte"]["difference"]["value"] == -back["bits_per_byte"]["difference"]["value"] != 0


def test_against_with_plato_models_and_a_corpus(evaluate, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("megaplato.evaluation.against._MEMORISATION_BUDGET", 300)
    for kind in "latent", "generation":
        write_model(model_of(kind, corpus.tokenizer), tmp_path / kind)
    write_model(random_model(corpus.tokenizer, LAYOUT, "coherence"), tmp_path / "evaluator")
    found = evaluate(tmp_path / "latent", "--against", tmp_path / "generation", "--json")["prediction"]
    for side, kind in ("after", "latent"), ("before", "generation"):
        assert found["bits_per_byte"][side] == pytest.approx(evaluate(tmp_path / kind, "--json")["bits_per_byte"])

    text = evaluate(tmp_path / "generation", "--against", tmp_path / "generation", "--limit=8", data=corpus.folder)
    assert "bits per byte" in text and "too few to tell" in text and "word for word" in text
    assert "run evaluate on each" in evaluate(tmp_path / "generation", "--against", tmp_path / "evaluator")
    assert "does not exist" in evaluate(tmp_path / "generation", "--against", tmp_path / "mistyped")


def test_compare_points_to_against(command, chat_model):
    code, _, errors = command("compare", chat_model("qwen2")[1])
    assert code and "--against" in errors


@pytest.mark.hub
@pytest.mark.timeout(900)
def test_smollm2_knows_enough_of_the_questions(command, tmp_path):
    name, file = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "chat.txt"
    file.write_text("Hi! __eou__ Hello. __eou__\n")
    code, output, errors = command("evaluate", name, file, "--against", name, "--json")
    assert code == 0, errors
    found = json.loads(output)["questions"]["English"]
    assert found["kept"] == found["right_before"] > 150
