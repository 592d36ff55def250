"""Damaged files end in messages or in a UserError, and streamed JSON equals what Python's json module reads."""

import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures import ROOT
from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile
from megaplato.ingest.containers.json_stream import JsonStream
from megaplato.ingest.formats import FORMATS
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.notes import Notes
from megaplato.ingest.one_file import read_file
from megaplato.ingest.options import ReadOptions

CASES = sorted(
    path
    for path in (ROOT / "tests/exports").rglob("*.*")
    if path.suffix not in (".zip", ".xlsx", ".md") and path.name != "expected.json"
)
PARTS = ("users.json", "channels.json", "movie_lines.txt", "movie_conversations.txt")
PATTERNED = ["whatsapp_android.txt", "whatsapp_ios.txt", "irc.txt", "transcript.txt", "hh_rlhf.jsonl", "parlai.txt"]
PATTERNED += ["line.txt", "kakaotalk.txt", "qq.txt", "imessage_exporter.txt", "mail.mbox", "meeting.vtt"]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
PIECES = [*"\n\t \"',:[]{}<>-#|\\\0\u200e你9", "\n\n", "99999999999999999999", "\\ud83d", "__eou__", "Al: ", " EOS "]
VALUES = [None, True, 0, -1, 1.5, 1e300, 10**30, "", "x", "\ud83d", [], {}, [[]], [None], [{}], {"a": 1}, ["a", 1]]


def read_all(path, **options):
    """Returns whether the file gave messages and no error."""
    try:
        messages = read_file(DialogueFile(path, ReadOptions(**options), Notes()))
        return bool([message.to_json().encode() for message in messages])
    except UserError:
        return False


def with_damaged_text(text, draw):
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(text) + 1)
        text = (
            text[:at] + draw.choice([*PIECES, "", text[draw.randrange(at + 1) : at]]) + text[at + draw.randrange(4) :]
        )
    return text


def with_other_values(value, draw):
    if draw.random() < 0.04:
        return draw.choice(VALUES)
    if isinstance(value, dict):
        return {key: with_other_values(each, draw) for key, each in value.items() if draw.random() > 0.02}
    return [with_other_values(each, draw) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_no_damage_gives_a_traceback(tmp_path, case):
    draw = random.Random(case.name)
    text = case.read_text("utf-8-sig", errors="surrogateescape")
    was_read = []
    values = {".json": [text], ".jsonl": text.splitlines()}.get(case.suffix)
    for number in range(ROUNDS):
        if values and number % 2:
            damaged = "\n".join(json.dumps(with_other_values(json.loads(each), draw)) for each in values)
        else:
            damaged = with_damaged_text(text, draw)
        (tmp_path / "file").write_text(damaged, errors="surrogateescape")
        forced = draw.choice(FORMATS) if number % 5 == 0 else None
        was_read.append(read_all(tmp_path / "file", format=forced, skip_malformed=draw.random() < 0.5, redact=True))
    # A reader that refused everything would never crash either. Some cases are only a part of an export.
    (tmp_path / "file").write_bytes(case.read_bytes())
    assert any(was_read) or case.name in PARTS
    assert read_all(tmp_path / "file") or case.name in PARTS


@pytest.mark.parametrize(
    "filler", [" ", "1", "1 ", "a", "<", "a:", '"', "[", "@a.", "\u200e", "\n", "-", "【†", "\n> "], ids=ascii
)
def test_no_long_run_of_one_thing_hangs(tmp_path, filler):
    """A pattern that backtracked over these would outlast the test's time-out."""
    for name in PATTERNED:
        text = (ROOT / "tests/exports" / name).read_text("utf-8-sig")
        for at in 0, len(text) - 8:
            (tmp_path / "file").write_text(text[:at] + filler * 200_000 + text[at:])
            read_all(tmp_path / "file", redact=True)


def streamed(blocks):
    stream = JsonStream(InputFile(ROOT, ReadOptions(), Notes()), iter(blocks))
    return [stream.value() for _ in iter(stream.peek, "")]


TEXTS = st.text(st.sampled_from('a"\\\n\t,]NIu你😀\ud83d\ufeff'), max_size=6)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
)


@given(st.lists(JSON, max_size=3), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 9))
def test_streamed_json_equals_json_read_whole(value, indent, is_ascii, size):
    text = json.dumps(value, indent=indent, ensure_ascii=is_ascii)
    assert streamed(text[at : at + size] for at in range(0, len(text), size)) == [json.loads(text)]


def test_json_as_python_and_people_write_it():
    text = '[NaN, "a\n\tb", {"c": 1,},\n]\n\ufeff[2]'
    assert streamed([text]) == streamed(text) == [[None, "a\n\tb", {"c": 1}], [2]]


def test_one_object_may_be_longer_than_a_record(read):
    said = [{"id": n, "type": "message", "date_unixtime": "1", "from": "Al", "text": "a" * 100_000} for n in range(200)]
    assert len(read(json.dumps({"id": 1, "messages": said}, indent=1))) == 200
    assert len(read(json.dumps({f"t{n}": {"log": [each]} for n, each in enumerate(said)}))) == 200
