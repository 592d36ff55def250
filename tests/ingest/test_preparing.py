"""Trees, cleaning, parts and the report."""

import errno
import json
import random
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import TOKENIZER, chain
from jobs import wait_until
from megaplato.config import SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing import spooling, vocabulary
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare
from megaplato.ingest.preparing.rules import CleaningRules
from megaplato.ingest.preparing.splits import CorpusPart
from megaplato.text.message import SPLITS, Message

VALID = chain("v", "is it held out", "yes this one is")


def paths(corpus, split="train"):
    """Each sample's texts, from its reply back to the root."""
    walks = map(corpus.path_to_root, corpus.replies[split])
    return Counter(tuple(corpus.tokenizer.decode(turn.token_ids) for turn in walk) for walk in walks)


def report(folder):
    return json.loads((folder / "report.json").read_text())


def write(path, messages):
    path.write_text("".join(message.to_json() + "\n" for message in messages))
    return path


@settings(max_examples=20)
@given(st.lists(st.tuples(st.none() | st.integers(0, 13), st.booleans(), st.booleans()), max_size=12), st.randoms())
def test_any_links_give_the_trees_that_a_plain_walk_finds(tmp_path_factory, corpus, drawn, draw):
    """Orphans, cycles, blanks and repeats, in any order."""
    parents = {number: parent for number, (parent, _, _) in enumerate(drawn)}
    blank = {number for number, (_, one, other) in enumerate(drawn) if one and other}
    messages = [
        Message("t", str(n), None if p is None else str(p), None, "" if n in blank else f"m{n}")
        for n, p in parents.items()
    ]
    draw.shuffle(messages)
    parents = {int(m.id): None if parents[int(m.id)] in blank else parents[int(m.id)] for m in messages if m.text}

    def walk(number):
        seen = []
        while number in parents and number not in seen:
            seen, number = [*seen, number], parents[number]
        return seen, number

    for number in parents:
        if walk(number)[1] == number:
            parents[number] = None
    expected = [tuple(f"m{n}" for n in seen) for seen, _ in map(walk, parents) if len(seen) > 1]
    folder = tmp_path_factory.mktemp("trees") / "corpus"
    everything = [*messages, *messages[:2], *chain("other", "a", "b")]
    prepare({"train": everything, "valid": VALID}, folder, corpus.tokenizer)
    assert paths(Corpus(folder)) == Counter([*expected, ("b", "a")])


def test_a_chain_100_000_deep_with_children_first(tmp_path):
    rows = (f"{n},{n - 1 if n else ''},user {n % 7},soup\n" for n in reversed(range(100_000)))
    (tmp_path / "chain").write_text("id,parent,author,text\n" + "".join(rows))
    prepare({"train": DialogueFiles([tmp_path / "chain"]), "valid": VALID}, tmp_path / "corpus", TOKENIZER)
    corpus = Corpus(tmp_path / "corpus")
    assert sum(1 for _ in corpus.path_to_root(corpus.replies["train"][0])) == 100_000
    assert report(tmp_path / "corpus")["splits"]["train"] == {"threads": 1, "messages": 100_000, "samples": 99_999}
    assert {*corpus.sample(corpus.replies["train"][0], SampleLayout()).roles} == {*range(7)}


def test_a_shared_id_is_skipped_on_request(tmp_path, corpus):
    messages = [*chain("t", "a", "b"), *chain("t", "other")]
    prepare({"train": messages}, tmp_path / "c", corpus.tokenizer, CorpusRecipe(ReadOptions(skip_malformed=True)))
    assert paths(Corpus(tmp_path / "c")) == {("b", "a"): 1} and report(tmp_path / "c")["notes"][0]["count"] == 1


QUESTION = "what do you think of the new bridge over the river"
BREACHES = {
    "min_pieces": ["a"],
    "max_pieces": ["q z " * 70],
    "max_word": ["so " + "ha" * 16],
    "max_characters": ["the " * 300],
    "min_letters": ["12 + 34 = 46 ok"],
    "urls": ["see https://example.com now", "请看www.example.com"],
    "strings": ["go to r/pics now", "this &amp that"],
    "max_overlap": [QUESTION + " eh"],
    "max_repeats": ["me too friend"] * 4,
    "words": ["oh Darn it", "你是笨蛋吗", "what an a$$ he is"],
    "bots": ["beep goes the bot"],
    "forums": ["a closed forum"],
}
FINE = [
    "either/or is a darning word",
    "好的！",
    "谢谢",
    "我觉得这座新桥修得非常漂亮而且过河比以前方便多了大家都很喜欢它真的",
    "the new bridge",
]


@pytest.mark.parametrize("off", [None, "max_overlap", "urls"])
def test_each_rule_drops_its_message_and_all_beneath(tmp_path, corpus, off):
    for name, content in ("words", "darn\n笨蛋\na$$\n"), ("bots", "Beeper\n"), ("forums", "r/Closed\n"):
        (tmp_path / name).write_text(content)
    lists = [(name, str(tmp_path / name)) for name in ("words", "bots", "forums")]
    settings = [*lists, ("max_repeats", "3"), ("max-pieces", "120"), *[(off, "off")] * bool(off)]
    rules = CleaningRules.from_options("reddit", settings)
    messages = [Message("t", "root", None, None, QUESTION)]
    for n, (rule, text) in enumerate([(r, t) for r, texts in (BREACHES | {None: FINE}).items() for t in texts]):
        speaker, forum = "beeper" if rule == "bots" else "ann", "closed" if rule == "forums" else "open"
        messages.append(Message("t", f"{n}", "root", speaker, text, forum=forum))
        messages.append(Message("t", f"{n}+", f"{n}", None, f"an answer to number {n}"))
        messages.append(Message("t", f"{n}++", f"{n}+", None, f"and more of that kind {n}"))
    prepare({"train": messages, "valid": VALID}, tmp_path / "c", corpus.tokenizer, CorpusRecipe(rules=rules))
    expected = {rule: len(texts) for rule, texts in BREACHES.items() if rule != off}
    assert report(tmp_path / "c")["dropped_by_rule"] == expected | {
        "beneath a dropped message": 2 * sum(expected.values())
    }
    assert {path[-2] for path in paths(Corpus(tmp_path / "c"))} == {*FINE, *BREACHES.get(off, ())}


def forum(threads):
    draw, words = random.Random(0), ["soup", "salt", "red", "two", "www.", "tea", "bread"]
    messages = [
        Message(f"t{t}", str(n), str(draw.randrange(n)) if n else None, draw.choice("abc"), text)
        for t in range(threads)
        for n in range(6)
        for text in [" ".join(draw.choices(words, k=draw.randint(2, 3)))]
    ]
    draw.shuffle(messages)
    return messages


@pytest.mark.parametrize("given", [True, False])
def test_the_parts_together_equal_one_run(tmp_path, corpus, given):
    recipe = CorpusRecipe(rules=CleaningRules(max_repeats=9), drop_overlap=True)
    made = []
    for part in None, CorpusPart.parse("0/3"), CorpusPart.parse("1/3"), CorpusPart.parse("2/3"):
        folder = tmp_path / f"corpus [{part}]"
        prepare({"train": forum(200)}, folder, corpus.tokenizer if given else 300, replace(recipe, part=part))
        made.append(Corpus(folder))
    whole, *parts = made
    assert (
        len({corpus.tokenizer.fingerprint for corpus in made}) == 1 and all(map(paths, parts)) and paths(whole, "valid")
    )
    for split in SPLITS:
        assert sum((paths(part, split) for part in parts), Counter()) == paths(whole, split)
    dropped = [Counter(report(corpus.folder)["dropped_by_rule"]) for corpus in made]
    assert sum(dropped[1:], Counter()) == dropped[0] and dropped[0]["max_repeats"]
    with pytest.raises(UserError, match="holds part 2/3, which would be lost"):
        prepare({"train": forum(3)}, folder, 300, CorpusRecipe(part=CorpusPart(1, 3)))


def test_workers_give_the_same_corpus_and_their_errors(tmp_path, monkeypatch):
    messages = forum(40)
    files = [write(tmp_path / str(n), messages[n::3]) for n in range(3)]
    prepare({"train": DialogueFiles(files)}, tmp_path / "alone", TOKENIZER)
    monkeypatch.setattr(spooling, "BYTES_FOR_WORKERS", 8)
    monkeypatch.setattr(spooling, "cores", lambda: 2)
    prepare({"train": DialogueFiles(files)}, tmp_path / "together", TOKENIZER)
    assert Corpus(tmp_path / "alone").fingerprint == Corpus(tmp_path / "together").fingerprint
    files[1].write_text(files[1].read_text() + "{\n")
    with pytest.raises(UserError, match="1, line 81: this is not one whole JSON value"):
        prepare({"train": DialogueFiles(files)}, tmp_path / "together", TOKENIZER)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_prepare_leaves_the_earlier_corpus(tmp_path, how):
    prepare({"train": forum(3)}, tmp_path / "corpus", TOKENIZER)
    before = paths(Corpus(tmp_path / "corpus"))
    command = [sys.executable, "-m", "megaplato", "prepare", "/dev/stdin", "--out", tmp_path / "corpus"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(tmp_path.glob("corpus/.megaplato-writing/new/*")))
        process.send_signal(how)
        assert process.wait(60) and b"Traceback" not in process.stderr.read()
    assert paths(Corpus(tmp_path / "corpus")) == before
    assert (tmp_path / "corpus/.megaplato-writing").exists() == (how == signal.SIGKILL)


INTERRUPTED_IN_A_FINALIZER = """
import signal, sys, weakref
from megaplato.cli import main
from megaplato.ingest.preparing import prepare

def spool_sources(*arguments, real=prepare.spool_sources):
    weakref.finalize(set(), signal.raise_signal, signal.{name})
    return real(*arguments)

prepare.spool_sources = spool_sources
signal.signal(signal.SIGINT, signal.{on_sigint})
main()
"""


@pytest.mark.parametrize(("name", "on_sigint"), [("SIGINT", "default_int_handler"), ("SIGTERM", "SIG_IGN")])
def test_an_interrupt_that_arrives_in_a_finalizer_is_not_lost(tmp_path, name, on_sigint):
    script = INTERRUPTED_IN_A_FINALIZER.format(name=name, on_sigint=on_sigint)
    command = [sys.executable, "-c", script, "prepare", "/dev/stdin", "--out", tmp_path / "corpus"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 130 and b"Traceback" not in process.stderr.read()


def test_the_report(tmp_path, corpus, command):
    long = "soup " * 200
    train = [*chain("a", "How are you?", "Fine!", long, "So long"), *chain("b", "你好", "再见")]
    test = [*chain("c", "how are you", "fine .", "Good"), *chain("d", "你 好！", "再见。"), *chain("e", "你好", "不好")]
    files = (
        write(tmp_path / "train", train),
        "--valid",
        write(tmp_path / "valid", VALID),
        "--test",
        write(tmp_path / "test", test),
    )
    code, output, _ = command(
        "prepare", *files, "--tokenizer", corpus.folder, "--out", tmp_path / "c", "--drop-overlap"
    )
    found = report(tmp_path / "c")
    assert code == 0 and "2 of 4 test samples (50.0%). They are dropped" in output
    assert {path[0] for path in paths(Corpus(tmp_path / "c"), "test")} == {"Good", "不好"}
    assert found["truncation"]["128"] == {"replies_cut": 0.25, "contexts_cut": 0.0, "samples_skipped": 0.25}
    assert found["lengths"]["reply"]["longest"] == len(corpus.tokenizer.encode([long])[0])
    assert found["threads_by_speakers"] == {"2": 6}


def test_a_files_own_splits_are_kept(tmp_path, corpus):
    (tmp_path / "file").write_text(json.dumps({split: [["hi", split]] for split in SPLITS}))
    prepare(
        {split: DialogueFiles([tmp_path / "file"]) for split in ("train", "test")}, tmp_path / "c", corpus.tokenizer
    )
    assert [paths(Corpus(tmp_path / "c"), split) for split in SPLITS] == [{(split, "hi"): 1} for split in SPLITS]


def test_a_test_file_in_the_training_folder_is_not_trained_on(tmp_path, corpus, command):
    (files := tmp_path / "files").mkdir()
    for split in SPLITS:
        write(files / split, chain(split, "hi", split))
    held_out = "--valid", files / "valid", "--test", files / "test"
    assert command("prepare", files, *held_out, "--tokenizer", corpus.folder, "--out", tmp_path / "c")[0] == 0
    assert [paths(Corpus(tmp_path / "c"), split) for split in SPLITS] == [{(split, "hi"): 1} for split in SPLITS]


def test_a_choice_of_no_targets_names_the_speakers(tmp_path, command):
    (tmp_path / "file").write_text("speaker,text\nann,Is it late?\nben,A little\n")
    code, _, errors = command("prepare", tmp_path / "file", "--target-speaker", "agent", "--out", tmp_path / "c")
    assert code == 1 and all(word in errors for word in ("--target-speaker", "ann", "ben"))


def test_much_chinese_gets_a_larger_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "LARGE_CHINESE", 100_000)
    draw, characters = random.Random(0), [chr(0x4E00 + n) for n in range(2000)]
    for threads, size in (1000, 8001), (3000, 30_000):
        texts = [["".join(draw.choices(characters, k=30)) for _ in "ab"] for _ in range(threads)]
        prepare({"train": [m for n, pair in enumerate(texts) for m in chain(str(n), *pair)]}, tmp_path / "c", None)
        assert Corpus(tmp_path / "c").tokenizer.size == size


def test_a_full_disk_is_named_and_the_earlier_corpus_stays(tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    prepare({"train": VALID}, tmp_path / "corpus", TOKENIZER)
    monkeypatch.setattr(spooling.Spool, "close", fill_disk)
    with pytest.raises(UserError, match=r"too little disk space to prepare .*corpus.* --scratch"):
        prepare({"train": chain("t", "another", "corpus")}, tmp_path / "corpus", TOKENIZER)
    assert paths(Corpus(tmp_path / "corpus")) == {("yes this one is", "is it held out"): 1}


def test_the_example_is_real_chats_that_prepare_takes(command, tmp_path):
    (tmp_path / "chats.jsonl").write_text(command("example")[1])
    code, output, errors = command("prepare", tmp_path / "chats.jsonl", "--out", tmp_path / "corpus")
    assert code == 0 and "320 messages" in output and "warning" not in errors
