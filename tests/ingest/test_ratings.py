"""How each source's ratings are read."""

import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from megaplato.errors import UserError
from megaplato.evaluation.dialogues import linked_entries
from megaplato.ingest.conditions import Condition

ASKED, GOOD, BAD = "What colour is the sky?", "It is blue.", "It is green."
USER = {"role": "user", "content": ASKED}
CHOSEN, REJECTED = ({"role": "assistant", "content": text} for text in (GOOD, BAD))


def as_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_csv(*records):
    writer = csv.writer(text := io.StringIO())
    writer.writerow(records[0])
    writer.writerows([json.dumps(v) if isinstance(v, list | dict) else v for v in each.values()] for each in records)
    return text.getvalue()


def as_parquet(*records):
    parquet.write_table(pa.Table.from_pylist(list(records)), content := io.BytesIO())
    return content.getvalue()


def replies(messages, field):
    """Returns the parent's text, the text and a field of each reply that may be learnt from."""
    texts = {(each.thread, each.id): each.text for each in messages}
    found = [each for each in messages if each.parent and each.target]
    return [(texts[each.thread, each.parent], each.text, getattr(each, field)) for each in found]


def shared(role, text):
    return {"from": role, "value": text}


PAIRS = {
    "standard": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "conversational": {"prompt": [USER], "chosen": [CHOSEN], "rejected": [REJECTED]},
    "texts after turns": {"prompt": [USER], "chosen": GOOD, "rejected": BAD},
    "implicit": {"chosen": [USER, CHOSEN], "rejected": [USER, REJECTED]},
    "ultrafeedback": {
        "prompt": ASKED,
        "chosen": [USER, CHOSEN],
        "rejected": [USER, REJECTED],
        "messages": [USER, CHOSEN],
        "score_chosen": 8.0,
    },
    "only the rejected answer": {"chosen": [USER, CHOSEN], "rejected": [REJECTED]},
    "alpaca": {"instruction": ASKED, "input": "", "chosen": GOOD, "rejected": BAD},
    "with a reference": {"question": ASKED, "answer": "Azure.", "chosen": GOOD, "rejected": BAD, "label": 0},
    "argilla": {"instruction": ASKED, "chosen_response": GOOD, "rejected_response": BAD},
    "sharegpt": {
        "conversations": [shared("human", ASKED)],
        "chosen": shared("gpt", GOOD),
        "rejected": shared("gpt", BAD),
    },
    "swift": {"messages": [USER, CHOSEN], "rejected_response": BAD},
    "openai": {"input": {"messages": [USER]}, "preferred_output": [CHOSEN], "non_preferred_output": [REJECTED]},
    "hh": {key: f"\n\nHuman: {ASKED}\n\nAssistant: {text}" for key, text in (("chosen", GOOD), ("rejected", BAD))},
    "hh with a prompt": {"prompt": f"\n\nHuman: {ASKED}\n\nAssistant:", "chosen": f" {GOOD}", "rejected": f" {BAD}"},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_a_pair_gives_two_siblings(read, layout):
    for write in as_lines, as_csv, as_parquet:
        messages = read(write(PAIRS[layout], PAIRS[layout]))
        assert replies(messages, "rejected") == [(ASKED, GOOD, False), (ASKED, BAD, True)] * 2
        assert messages[1].speaker == messages[2].speaker
        assert read("".join(each.to_json() + "\n" for each in messages)) == messages
        assert [entry.utterance.text for entry in linked_entries(messages)] == [ASKED, GOOD] * 2


def test_two_texts_share_their_prompt(read):
    record = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    for write in as_lines, as_csv:
        assert replies(read(write(record)), "rejected") == [
            ("The sky is", "blue.", False),
            ("The sky is", "black.", True),
        ]
    with pytest.raises(UserError, match="--column context"):
        read(as_lines(record | {"title": "Say what you see"}))


def test_dialogues_are_paired_where_they_first_differ(read):
    more = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes."}]
    echo = {"role": "assistant", "content": ASKED}

    def said(**record):
        return [(each.text, each.rejected) for each in read(as_lines(record))[1:]]

    longer = said(chosen=[USER, CHOSEN, *more], rejected=[USER, REJECTED, *more])
    assert longer == [(GOOD, False), ("Sure?", False), ("Yes.", False), (BAD, True)]
    assert said(chosen=[USER, CHOSEN], rejected=[more[0], REJECTED]) == [(GOOD, False)]
    assert said(prompt=[USER], chosen=[CHOSEN], rejected=[]) == [(GOOD, False), ("", True)]
    assert said(prompt=[USER], chosen=[CHOSEN], rejected=[echo]) == [(GOOD, False), (ASKED, True)]


@pytest.mark.parametrize(
    "record",
    [
        lambda asked, said, label: {"prompt": asked["content"], "completion": said["content"], "label": label},
        lambda asked, said, label: {"prompt": [asked], "completion": [said], "label": label},
        lambda asked, said, label: {"messages": [asked, said], "kto_tag": label},
    ],
)
def test_labels_are_thumbs_and_one_prompt_has_one_family(read, record):
    other = USER | {"content": "And grass?"}
    for write in as_lines, as_csv:
        messages = read(write(record(USER, CHOSEN, True), record(other, REJECTED, True), record(USER, REJECTED, False)))
        assert replies(messages, "thumb") == [(ASKED, GOOD, True), ("And grass?", BAD, True), (ASKED, BAD, False)]
        assert len(messages) == 5
        assert [entry.is_in_loss for entry in linked_entries(messages)] == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("column", "cells", "options", "field", "expected"),
    [
        ("Rating", ["up", "Thumbs Down", ""], {}, "thumb", [True, False, None]),
        ("feedback", ["👍🏽", "👎", "neutral"], {}, "thumb", [True, False, None]),
        ("rating", ["TRUE", "no"], {}, "thumb", [True, False]),
        ("vote", [1, -1, 0], {}, "thumb", [True, False, None]),
        ("thumb", [1, 0], {}, "thumb", [True, False]),
        ("rating", [1, 0], {}, "score", [1, 0]),
        ("rating", [1, 0], {"columns": {"rating": "rating"}}, "thumb", [True, False]),
        ("stars", [5, "3,5", "?"], {}, "score", [5, 3.5, None]),
        ("score", [5, 1], {}, "score", [None, None]),
        ("score", [5, 1], {"columns": {"rating": "score"}}, "score", [5, 1]),
        ("rank", [0, 1], {"columns": {"rating": "rank"}}, "rank", [0, 1]),
        ("rating", ["PG", "R", "bad"], {}, "thumb", [None] * 3),
        ("rating", ["up", "down"], {"columns": {"rating": ""}}, "thumb", [None, None]),
        ("rating", ["down", "down"], {"target_if": (Condition.parse("rating=down"),)}, "thumb", [None, None]),
        ("feedback", [""] * 1000 + [1, -1], {}, "thumb", [None] * 1000 + [True, False]),
        ("rating", [1] * 1000 + [-1], {}, "thumb", [True] * 1000 + [False]),
        ("stars", [1] * 1000 + [5], {}, "score", [1] * 1000 + [5]),
        ("label", ["good", "bad", "neutral"], {}, "thumb", [True, False, None]),
        ("label", ["positive", "negative"], {}, "thumb", [None, None]),
        ("thumbs_up", [1, 0], {}, "thumb", [True, False]),
        ("thumbs_down", [1, 0, "true"], {}, "thumb", [False, True, False]),
        ("disliked", [1, 0], {"columns": {"rating": "disliked"}}, "thumb", [False, True]),
        ("rejected", ["true", "false"], {}, "rejected", [False, False]),
    ],
)
def test_a_rating_column(read, column, cells, options, field, expected):
    rows = [{"prompt": ASKED, "response": f"answer {n}", column: cell} for n, cell in enumerate(cells)]
    messages = read(as_csv(*rows), **options)
    assert [value for *_, value in replies(messages, field)] == expected
    unrated = next((n for n, value in enumerate(expected) if value), len(rows) - 1)  # each has its own prompt
    assert len(messages) == len(rows) + 1 + unrated * (expected[0] is None or not any(expected))


def test_a_rating_of_a_whole_ticket_judges_no_reply(read):
    def thumbs(*ratings):
        rows = [{"ticket": 1, "text": f"turn {n}", "rating": rating} for n, rating in enumerate(ratings)]
        return [each.thumb for each in read(as_csv(*rows))]

    assert thumbs("bad", "bad", "bad") == [None] * 3
    assert thumbs("", "bad", "good") == [None, False, True]


def test_ranks_and_votes(read):
    root = {
        "message_tree_id": "r",
        "message_id": "r",
        "parent_id": None,
        "role": "prompter",
        "text": ASKED,
        "rank": None,
    }
    below = [root | {"message_id": t, "parent_id": "r", "text": t, "rank": n} for n, t in enumerate((GOOD, BAD))]
    for content in as_lines(root, *below), as_csv(root, *below), as_lines({"prompt": root | {"replies": below}}):
        assert replies(read(content), "rank") == [(ASKED, GOOD, 0), (ASKED, BAD, 1)]
    comment = {"id": "a", "body": GOOD, "parent_id": "t3_p", "link_id": "t3_p", "score": 7, "created_utc": "1136073600"}
    said = {"id": "a", "text": GOOD, "reply-to": "p", "root": "p", "meta": {"score": 7}, "timestamp": 1136073600}
    for record in comment, said:
        (message,) = read(as_lines(record))
        assert (message.score, message.time) == (7, 1136073600)
        assert read(message.to_json()) == [message]
    assert read(as_lines(comment | {"created_utc": None}))[0].score is None


# Each message's parent and role, in the order in which they were written. q2 edits q1.
BRANCHES = {
    "q1": (None, "user"),
    "a1": ("q1", "assistant"),
    "q2": (None, "user"),
    "b1": ("q2", "assistant"),
    "b2": ("q2", "assistant"),
    "b3": ("q2", "assistant"),
    "r1": ("b2", "user"),
    "c1": ("r1", "assistant"),
    "r2": ("b2", "user"),
    "c2": ("r2", "assistant"),
}


def test_a_retried_answer_loses_and_an_edited_prompt_does_not(read):
    def rejected(record):
        return sorted(each.text for each in read(json.dumps([record])) if each.rejected)

    mapping, turns = {}, []
    for time, (id_, (parent, role)) in enumerate(BRANCHES.items(), 10**9):
        content = {"content_type": "text", "parts": [id_]}
        mapping[id_] = {
            "parent": parent,
            "message": {"author": {"role": role}, "content": content, "create_time": time},
        }
        sender = "human" if role == "user" else role
        turns.append(
            {"uuid": id_, "parent_message_uuid": parent or "0", "sender": sender, "text": id_, "created_at": time}
        )
    assert rejected({"mapping": mapping, "current_node": "c2"}) == rejected({"chat_messages": turns}) == ["b1", "b3"]
    assert rejected({"mapping": mapping, "current_node": "b1"}) == ["b2", "b3"]


@pytest.mark.parametrize(("first", "late"), [([1], 5), ([0, 1], -1)])
def test_a_late_number_may_not_change_what_earlier_ones_meant(read, first, late):
    rows = [{"prompt": ASKED, "response": GOOD, "rating": cell} for cell in [*first * 1000, late]]
    with pytest.raises(UserError, match=f"rating is {late} here"):
        read(as_csv(*rows), skip_malformed=True)


@pytest.mark.parametrize("answer", ["No", "1", 1])
def test_a_rejected_answer_may_look_like_a_flag(read, answer):
    for write in as_lines, as_csv:
        messages = read(write({"messages": [USER, CHOSEN], "rejected_response": answer}))
        assert replies(messages, "rejected") == [(ASKED, GOOD, False), (ASKED, str(answer), True)]


@pytest.mark.parametrize(
    ("key", "cell", "expected"),
    [
        ("feedback", "down", False),
        ("feedback", "up", True),
        ("thumb", False, False),
        ("thumbs_down", 1, False),
        ("rating", -1, False),
        ("rating", 4, None),
        ("feedback", "It was too long.", None),
    ],
)
def test_a_chat_or_its_turn_may_have_a_thumb(read, key, cell, expected):
    for record in {"messages": [USER, CHOSEN], key: cell}, {"messages": [USER, CHOSEN | {key: cell}]}:
        assert read(as_lines(record))[-1].thumb is expected
        assert read(as_lines(*[{"messages": [USER, REJECTED]}] * 1000, record))[-1].thumb is expected


def test_a_record_that_continues_another_still_finds_its_sibling(read):
    more = [USER, CHOSEN, USER | {"content": "Sure?"}]
    chats = [[USER, CHOSEN], [*more, CHOSEN], [more[-1], CHOSEN], [*more, REJECTED]]
    messages = read(as_lines(*({"messages": each, "label": "bad" if REJECTED in each else "good"} for each in chats)))
    _, good, _, bad = (each for each in messages if each.is_rated)
    assert (good.thread, good.parent, good.thumb, bad.thumb) == (bad.thread, bad.parent, True, False)


@pytest.mark.parametrize("others", [{}, {"source": "my set"}, {"note": "written by my own team"}])
@pytest.mark.parametrize("asked", ["Look up. What colour is it? ", "Name its colour\n", "天是什么颜色？"])
def test_a_shared_prompt_ends_with_its_last_sentence(read, asked, others):
    messages = read(as_lines({"chosen": asked + GOOD, "rejected": asked + BAD} | others))
    assert [each.text for each in messages] == [asked.strip(), GOOD, BAD]


def test_beside_thumbs_up_a_row_with_no_thumb_down_may_be_unrated(read):
    thumbs = (1, 0), (0, 1), (0, 0), (1, "")
    rows = [
        {"prompt": ASKED, "response": f"answer {n}", "thumbs_up": up, "thumbs_down": down}
        for n, (up, down) in enumerate(thumbs)
    ]
    assert [value for *_, value in replies(read(as_csv(*rows)), "thumb")] == [True, False, None, True]
