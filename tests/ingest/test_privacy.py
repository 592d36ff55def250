"""What a corpus holds in place of private details. Every value here is made up."""

import json
import re
import shutil
import stat

import pytest
from trees import lines

from megaplato.data.corpus import Corpus
from megaplato.ingest.privacy.pii import value_of

SECRETS = {
    "ann.lee@example.org": "mail me at {}",
    "415-555-0134": "or call {} tonight",
    "4111 1111 1111 1111": "pay with {}",
    "DE89 3704 0044 0532 0130 00": "or send it to {}",
    "078-05-1120": "the form wants {}",
    "Tr0ub4dor&3": "the wifi password is {}",
    "sk-9f86d081884c7d659a2feaa0c55ad015": "use {} for the bot",
    "13800138000": "加我微信vx{}",
    "11010519491231002X": "我的身份证是{}",
    "woaini1314": "密码是{}，别告诉别人",
}


def chat(*texts, system=None, speakers=("Ann", "Bo")):
    turns = [{"name": speakers[number % len(speakers)], "content": text} for number, text in enumerate(texts)]
    return {"messages": turns} | ({"system": system} if system else {})


@pytest.fixture
def prepare(command, tmp_path):
    """Gives the corpus of these chats, the text of each of its nodes, and what the command logged."""

    def prepare(chats, *options):
        (tmp_path / "chats.jsonl").write_text(lines(*chats))
        code, _, errors = command("prepare", tmp_path / "chats.jsonl", "--out", tmp_path / "corpus", *options)
        assert not code, errors
        corpus = Corpus(tmp_path / "corpus")
        return corpus, [corpus.tokenizer.decode(corpus.token_ids(node)) for node in range(len(corpus.nodes))], errors

    return prepare


@pytest.mark.parametrize("has_template", [False, True])
def test_no_planted_secret_is_in_any_file_of_the_corpus(prepare, chat_model, has_template):
    speakers = "Ann", "+49 151 2345678", "小满"
    chats = [
        chat("hello", said.format(secret), f"so {secret} it is", speakers=speakers) for secret, said in SECRETS.items()
    ]
    chats += [chat("what's the password?", "no idea", "hunter22", speakers=speakers), chat("hi", "woaini1314 works")]
    corpus, texts, errors = prepare(chats, *(["--tokenizer", chat_model("qwen2")[1]] if has_template else []))
    stored = "".join(path.read_text(errors="ignore") for path in corpus.folder.rglob("*") if path.is_file())
    for secret in *SECRETS, "hunter22", "2345678":
        assert secret not in stored + "\n".join(texts) + errors
    assert ("person 1" in texts) == has_template and "[password] works" in texts
    report = json.loads((corpus.folder / "report.json").read_text())
    counts = {note["what"]: note["count"] for note in report["notes"]}
    assert counts["password(s) are replaced"] == 6 and counts["phone number(s) are replaced"] == 4
    assert "chats.jsonl" not in json.dumps(report | {"notes": []})


@pytest.mark.parametrize(
    ("first", "second", "secret"),
    [
        ("wifi密码是多少？", f"{'等一下我去看看，' * 9}对了是 Lw3Zr9Tn88", "Lw3Zr9Tn88"),
        (f"{'Thanks for writing to us. ' * 12}What is your passport number?", "533810472", "533810472"),
        ("What is your passport number?", f"533810472. {'I hope that this helps. ' * 12}", "533810472"),
        ("it says JG 10 37 52 B", "did you say jg103752b", "103752"),
    ],
    ids=["long Chinese answer", "long question", "long answer", "ID in small letters"],
)
def test_a_detail_is_known_by_the_message_before_it(prepare, first, second, secret):
    _, texts, _ = prepare([chat(first, second)])
    assert len(texts) == 2 and secret.lower() not in "".join(texts).lower()


def test_a_copy_stays_a_copy_of_a_value_that_differs_in_each_thread(prepare):
    chats = [chat(f"{n}: I am on +1 415 555 0134, or 555-7658", "Calling (415) 555-0134 now") for n in range(2)]
    _, texts, _ = prepare(chats)
    asked = [re.fullmatch(r"\d: I am on (\+1 4\d\d \d{3} \d{4}), or \[phone\]", text)[1] for text in texts[::2]]
    said = [re.fullmatch(r"Calling (\(4\d\d\) \d{3}-\d{4}) now", text)[1] for text in texts[1::2]]
    values = [value_of("phone", each) for each in asked]
    assert values == [value_of("phone", each) for each in said] and len({*values, "155550134"}) == 3
    assert prepare(chats)[1] == texts


@pytest.mark.parametrize(
    ("said", "copied"),
    [
        ("my phone is 612 345 678", "so 612345678"),
        ("it is 415-555-2671", "your order 4155552671"),
        ("card 4111 1111 1111 1112", "ends 1112 (4111111111111112"),
        ("my password is Summer2024!", "so summer2024"),
    ],
)
def test_a_copy_in_another_form_is_replaced_too(read, said, copied):
    first, second = (message.text for message in read(lines(chat(said, copied)), redact=True))
    new, copy, old = (re.sub(r"\W", "", text).lower()[-9:] for text in (first, second, copied))
    assert new == copy != old


def test_an_ordinary_word_is_a_password_only_in_the_thread_that_says_so(prepare):
    _, texts, _ = prepare([chat("password: sunshine", "sunshine, got it"), chat("Weather?", "All sunshine")])
    assert texts[1] == texts[0].removeprefix("password: ") + ", got it" != "sunshine, got it"
    assert texts[3] == "All sunshine"


def test_a_speaker_who_is_spoken_to_is_no_password(prepare):
    said = "type the password ann1234", "thanks"
    assert prepare([chat(*said, speakers=("Bo", "ann1234"))])[1] == list(said)


def test_a_system_prompt_and_what_is_copied_from_it_stay_but_not_in_the_vocabulary(prepare):
    system = "Our line is 4155550134. The password is Zebraquokka."
    corpus, texts, errors = prepare([chat("Phone?", "It is 415-555-0134, not 626-555-1739", system=system)])
    assert "warning: 1 message(s) copy personal data from their system prompt" in errors
    assert texts[1:] == ["It is 415-555-0134, not [phone]", system]
    assert not any(re.search("quok|41555", corpus.tokenizer.spelling(id_)) for id_ in range(corpus.tokenizer.size))


def test_a_value_that_recurs_is_named_with_keep_and_can_be_kept(prepare):
    chats = [chat(f"Problem {n}", "Call 1-800-555-0199, password: Tr0ub4dor") for n in range(3)]
    _, texts, errors = prepare(chats)
    assert "give --keep 1-800-555-0199." in errors and "Tr0ub4dor" not in errors
    assert texts[1] == "Call [phone], password: [password]"
    _, texts, errors = prepare(chats, "--keep", "(800) 555 0199", "--keep", "nobody@example.org")
    assert texts[1] == "Call 1-800-555-0199, password: [password]"
    assert "--keep nobody@example.org matches no personal data" in errors and "0199" not in errors


def test_redact_adds_links_and_handles_and_no_redact_replaces_nothing(prepare):
    said = "@ann see https://t.co/a or mail a@b.org or call 13800138000"
    chats = [chat("Where?", said)]
    assert prepare(chats)[1][1] == "@ann see https://t.co/a or mail [email] or call [phone]"
    assert prepare(chats, "--redact")[1][1] == "[handle] see [link] or mail [email] or call [phone]"
    corpus, texts, _ = prepare(chats, "--no-redact")
    assert texts[1] == said
    assert not any(re.search(r"\d{5}", corpus.tokenizer.spelling(id_)) for id_ in range(corpus.tokenizer.size))


def test_a_speaker_leaves_no_trace_of_the_number(prepare):
    def stored(number):
        corpus, _, _ = prepare([chat("Hi", "Hello", "Bye", speakers=(number, "person 1"))])
        return corpus.nodes.tobytes(), json.loads((corpus.folder / "report.json").read_text())["replies_by_speaker"]

    first = stored("+49 151 2345678")
    assert first == stored("bo@example.org") and first[1] == {"person 1": 1, "person 2": 1}


def test_other_commands_replace_only_if_asked_and_after_the_speaker_is_chosen(read):
    content = lines(
        chat("Hi", "Mail a@b.org", "Bye", speakers=("+49 151 2345678", "+49 151 2345679"), system="Be kind")
    )
    assert read(content)[1].text == "Mail a@b.org"
    messages = read(content, redact=True, target_speaker="678")
    assert [(each.speaker, each.text, each.target) for each in messages] == [
        ("person 1", "Hi", True),
        ("person 2", "Mail [email]", False),
        ("person 1", "Bye", True),
    ]
    assert messages[2].knowledge == ("Be kind",)


@pytest.mark.parametrize(("mode", "shut_out"), [(0o600, 0o077), (0o640, 0o007)])
def test_a_corpus_is_as_private_as_its_files(prepare, tmp_path, mode, shut_out):
    def modes():
        corpus, _, _ = prepare([chat("Hi", "Hello")])
        return [stat.S_IMODE(path.stat().st_mode) for path in corpus.folder.rglob("*")]

    public = modes()
    (tmp_path / "chats.jsonl").chmod(mode)
    assert modes() == [each & ~shut_out for each in public] != public


def test_a_private_folder_makes_its_files_private(command, tmp_path):
    (tmp_path / "own").mkdir(mode=0o700)
    (tmp_path / "own/chats.jsonl").write_text(lines(chat("Hi", "Hello")))
    assert command("prepare", tmp_path / "own", "--out", tmp_path / "corpus")[0] == 0
    assert stat.S_IMODE((tmp_path / "corpus/tokens.bin").stat().st_mode) & 0o077 == 0


def test_a_private_model_stays_private_in_the_place_of_a_public_export(command, chat_model, tmp_path):
    def shared_bits():
        assert command("export", tmp_path / "model", "--format=hf", "--out", tmp_path / "out")[0] == 0
        return {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (tmp_path / "out").iterdir()}

    shutil.copytree(chat_model("qwen2")[1], tmp_path / "model")
    assert shared_bits() != {0}
    (tmp_path / "model/config.json").chmod(0o600)
    assert shared_bits() == {0}


@pytest.mark.parametrize(("pin", "others", "is_kept"), [("5829", 2, False), ("2019", 2, True), ("8080", 21, True)])
def test_a_pin_is_replaced_in_other_threads_unless_it_may_be_an_ordinary_number(prepare, pin, others, is_kept):
    elsewhere = (chat(f"locked out on day {day}", f"tell him {pin}") for day in range(others))
    _, texts, _ = prepare([chat("whats the door code again", f"its {pin}"), *elsewhere])
    assert f"its {pin}" not in texts and sum(pin in text for text in texts) == others * is_kept
