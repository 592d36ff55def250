"""The pairs and labels of a corpus, against a plain statement of the rules."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest

from megaplato.data.corpus import Corpus, read_report
from megaplato.data.preferences import GROUP_SIZE, PREFERENCE_FILES
from megaplato.errors import UserError
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare
from megaplato.text.message import SPLITS, Extras, Message, ToolCall
from megaplato.text.tokenizers import load_tokenizer

TOKENIZER = load_tokenizer(Path(__file__).parents[1] / "stored/1/checked-corpus")


def prepared(folder, sources, **recipe):
    text = prepare(sources, folder, TOKENIZER, CorpusRecipe(**{"reading": ReadOptions(redact=False)} | recipe))
    return Corpus(folder), text


def family(thread, *replies, question=None):
    """Returns a user's question, and an assistant's reply for each dictionary of fields."""
    root = Message(str(thread), "0", None, "user", question or f"question {thread}")
    answers = ({"text": f"answer {thread} {number}"} | fields for number, fields in enumerate(replies))
    return [root, *(Message(root.thread, str(n), "0", "assistant", **each) for n, each in enumerate(answers, 1))]


def random_reply(draw, kinds):
    fields = {"text": "" if draw.random() < 0.05 else f"answer {draw.randrange(25)}", "target": draw.random() > 0.05}
    fields["knowledge"] = ("be brief",) if draw.random() < 0.05 else ()
    ratings = {
        "rank": {"rank": draw.randrange(4)},
        "score": {"score": draw.randrange(4)},
        "votes": {"score": draw.randrange(6), "time": draw.randrange(4)},
        "thumb": {"thumb": draw.random() < 0.5},
        "rejected": {"rejected": draw.random() < 0.5},
    }
    for kind in kinds:
        fields |= ratings[kind] if draw.random() < 0.9 else {}
    return fields


def beats(a, b):
    if a.text == b.text or a.knowledge != b.knowledge:
        return False
    for own, other in (b.rejected, a.rejected), (a.thumb, b.thumb), (b.rank, a.rank):
        if None not in (own, other) and own != other:
            return own > other
    if None in (a.score, b.score) or a.score <= b.score:
        return False
    return None in (a.time, b.time) or (b.score >= 2 and a.time >= b.time)


def groups_of(replies):
    """Returns the rated replies of a family, and the groups of those that can be compared."""
    is_contested = any(each.rejected for each in replies)
    rated = [each for each in replies if is_contested or each.is_rated]

    def counts(each):
        has_only_votes = each.time is not None and each.thumb is None and each.rank is None and not is_contested
        return each.text and each.target and not (has_only_votes and each.score < 2)

    def merit(each):
        rank, score = 99 if each.rank is None else each.rank, -99 if each.score is None else each.score
        return each.rejected, [True, False, None].index(each.thumb), rank, -score

    order = sorted(filter(counts, rated), key=merit)
    count = -(-len(order) // GROUP_SIZE)
    return rated, [order[start::count] for start in range(count)]


def test_pairs_and_labels_follow_the_rules_in_any_order_of_messages(tmp_path):
    draw = random.Random(0)
    messages = []
    for thread, number in itertools.product(range(60), range(4)):
        kinds = draw.sample(["rank", "score", "votes", "thumb", "rejected"], draw.choice([0, 1, 1, 1, 2, 3]))
        for each in family(thread, *(random_reply(draw, kinds) for _ in range(draw.choice([1, 2, 3, 9, 10, 25])))):
            each.id, each.parent = f"{number}.{each.id}", each.parent and f"{number}.0"
            messages.append(each)
    draw.shuffle(messages)
    stored = [each for each in messages if each.text]
    node = {id(each): number for number, each in enumerate(stored)}
    families = {}
    for each in messages:
        if each.parent:
            families.setdefault((each.thread, each.parent), []).append(each)
    pairs, labels, places, couples = set(), {}, {}, 0
    for key, replies in families.items():
        rated, groups = groups_of(replies)
        couples += len(rated) * (len(rated) - 1) // 2
        for number, group in enumerate(groups):
            pairs |= {(node[id(a)], node[id(b)]) for a, b in itertools.permutations(group, 2) if beats(a, b)}
            for each in group:
                places[node[id(each)]] = *key, number
                balance = sum(beats(each, other) - beats(other, each) for other in group)
                if each.thumb is not None or balance:
                    labels[node[id(each)]] = balance > 0 if each.thumb is None else each.thumb

    corpus, text = prepared(tmp_path / "corpus", {"train": messages}, test_share=0.1)

    assert sorted(pair for split in SPLITS for pair in corpus.pairs[split].tolist()) == sorted(pairs)
    assert sorted(label for split in SPLITS for label in corpus.labels[split].tolist()) == sorted(labels.items())
    learnt = [node[id(each)] for each in stored if each.parent and each.target and not each.is_bad]
    assert sorted(reply for split in SPLITS for reply in corpus.replies[split].tolist()) == learnt
    split_of = {stored[reply].thread: split for split in SPLITS for reply in corpus.replies[split]}
    for split, depth in itertools.product(SPLITS, (1, 2, 3)):
        for nodes in corpus.pairs[split]["chosen"], corpus.labels[split]["node"]:
            runs = [key for key, _ in itertools.groupby(places[each][:depth] for each in nodes)]
            assert len(runs) == len(set(runs)) > 0
            assert {split_of[key[0]] for key in runs} == {split}
    report = read_report(corpus.folder)["preferences"]
    assert report["pairs"] == {split: len(corpus.pairs[split]) for split in SPLITS}
    assert report["bad"] == {split: (~corpus.labels[split]["is_good"]).sum() for split in SPLITS}
    assert sum(report["left_out"].values()) == couples - len(pairs)
    assert len(report["left_out"]) == 8
    assert f"{len(pairs):,} pair(s)" in text
    assert "objective.name=dpo" in text


def test_ten_thousand_ranked_replies_give_a_few_pairs_each(tmp_path):
    corpus, _ = prepared(tmp_path / "corpus", {"train": family(0, *({"rank": rank} for rank in range(10_000)))})
    pairs = corpus.pairs["train"]
    assert set(Counter([*pairs["chosen"].tolist(), *pairs["rejected"].tolist()]).values()) == {7, 8}
    assert (pairs["rejected"] - pairs["chosen"]).min() > 1000  # every group spans the ranks

    with (corpus.folder / "train.pairs").open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff")
    with pytest.raises(UserError, match=r"train\.pairs is damaged"):
        Corpus(corpus.folder, bytes_to_check=0).check_trees()


def test_ratings_that_prefer_nothing_leave_the_corpus_as_it_was(tmp_path):
    plain, _ = prepared(tmp_path / "plain", {"train": family(0, {}, {})})
    tied, text = prepared(tmp_path / "tied", {"train": family(0, {"score": 1}, {"score": 1})})
    assert tied.fingerprint == plain.fingerprint
    assert not any((tied.folder / name).exists() for name in PREFERENCE_FILES)
    assert len(tied.pairs["train"]) == len(tied.labels["test"]) == 0
    assert "a tie: 1" in text
    assert "preferences" not in read_report(plain.folder)


def test_a_prompt_stays_on_one_side_and_a_lone_bad_reply_may_be_held_out(tmp_path):
    contests = [family(n, {}, {"rejected": True}, question="is it so " * (1 + n % 20)) for n in range(60)]
    lone = [family(n, {"thumb": False}) for n in range(60, 90)]
    corpus, _ = prepared(tmp_path / "corpus", {"train": itertools.chain(*contests, *lone)}, valid_share=0.4)
    train, valid = (
        {tuple(corpus.token_ids(node)) for node in corpus.nodes["parent"][corpus.pairs[split]["chosen"]]}
        for split in ("train", "valid")
    )
    assert train
    assert valid
    assert not train & valid
    assert len(corpus.labels["valid"]) > 2 * len(corpus.pairs["valid"])


def test_training_keeps_a_good_reply_and_validation_gets_one(tmp_path):
    bad = [each for n in range(9) for each in family(n, {"thumb": False})]
    with pytest.raises(UserError, match="no good reply"):
        prepared(tmp_path / "corpus", {"train": bad})
    for share in 0.001, 0.999:
        corpus, _ = prepared(tmp_path / "corpus", {"train": bad + family(9, {}) + family(10, {})}, valid_share=share)
        assert [len(corpus.replies[split]) for split in SPLITS] == [1, 1, 0]


def test_a_rejected_reply_is_masked_and_dropped_as_any_other(tmp_path):
    call = Extras(calls=(ToolCall("look"),))
    train = [
        *family(0, {"text": "call ana"}, {"text": "call ben", "rejected": True}),
        *family(1, {}, {"extras": call, "rejected": True}),
        *family(2, {}, {"text": "no", "rejected": True}),
    ]
    valid = family(3, {}, {"text": "no", "rejected": True}, question="question 2")
    corpus, _ = prepared(tmp_path / "c", {"train": train, "valid": valid}, masks=("ana", "ben"), drop_overlap=True)
    assert [len(corpus.pairs[split]) for split in SPLITS] == [1, 0, 0]
    assert read_report(corpus.folder)["preferences"]["left_out"] == {
        "the same text": 1,
        "a reply is blank or dropped": 1,
        "a reply is also in training": 1,
    }


@pytest.mark.parametrize(
    ("contests", "share", "expected"), [(10, 1e-9, [True, True, True]), (1, 0.49, [True, False, False])]
)
def test_each_split_gets_a_pair_and_training_comes_first(tmp_path, contests, share, expected):
    train = [each for n in range(60) for each in family(n, {}, {"rejected": n < contests})]
    corpus, _ = prepared(tmp_path / "corpus", {"train": train}, valid_share=share, test_share=share)
    assert [len(corpus.pairs[split]) > 0 for split in ("train", "valid", "test")] == expected


def test_the_report_names_only_objectives_that_have_data(tmp_path):
    for name, thumbs in {"kto": (True, False), "neither": (True, True)}.items():
        train = [each for n in range(6) for each in family(n, {"thumb": thumbs[n % 2]})]
        _, text = prepared(tmp_path / name, {"train": train})
        assert "objective.name=dpo" not in text
        assert ("objective.name=kto" in text) == (name == "kto")
