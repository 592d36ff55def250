import json

import pytest
from trees import lines

from megaplato.data.corpus import Corpus
from megaplato.ingest.redacting import masked

DETAILS = {
    "email": ["ann.lee+x@mail.example.co.uk", "zoë@example.org", "123456789@qq.com"],
    "link": ["https://t.co/Ab1?u=a@b.co", "www.example.com", "HTTP://EXAMPLE.COM/a_(b)c", "bit.ly/3xYz"],
    "handle": ["@105845", "@Apple_Support", "@ann.lee"],
    "card": ["4111 1111 1111 1111", "5500-0000-0000-0004", "378282246310005", "3782 822463 10005"],
    "phone": [
        *("+44 20 7946 0958", "(626) 555-1739", "626.555.1739", "555-7658", "06.12.34.56.78", "+4915123456789"),
        *("13661306917", "010-83288149", "138 0013 8000", "１３６６１３０６９１７", "1-800-555-0199", "030/1234567"),
    ],
}


@pytest.mark.parametrize("around", ["{}", "Try {}.", "({}), or not", "请联系{}谢谢"])
@pytest.mark.parametrize(("kind", "detail"), [(kind, each) for kind in DETAILS for each in DETAILS[kind]])
def test_each_detail_is_masked_and_its_surroundings_stay(around, kind, detail):
    assert masked(around.format(detail)) == (around.format(f"[{kind}]"), {kind: 1})


@pytest.mark.parametrize(
    "text",
    [
        "On 2024-03-04 at 10:30, or 04.03.2024 10.30, as in 1893-1918.",
        "It costs $1234567890, or 1 250 000 euros, or 3.1415926535.",
        "Ping 192.168.10.100 on 2.6.24-16-386, open 9:00-17:00.",
        "Order 12345678 and parcel 1234 5678 9012 3456, code AB1234567890.",
        "See you @ 5 or @5pm, and read notes.txt/and more.",
    ],
)
def test_other_numbers_stay(text):
    assert masked(text) == (text, {})


def test_details_side_by_side():
    assert masked("010-69122591,010-69122592")[0] == "[phone],[phone]"
    assert masked("4111 1111 1111 1111 123 or 13661306917 13661306918")[0] == "[card] 123 or [phone] [phone]"
    assert masked("@小满\u2005好的")[0] == "[handle]\u2005好的"


def test_speakers_and_knowledge_are_masked_after_the_speaker_is_chosen(read):
    speakers = "+49 151 2345678", "+49 151 2345679", "+49 151 2345678"
    turns = [{"name": speaker, "content": "Hi"} for speaker in speakers]
    messages = read(lines({"system": "Mail a@b.org", "messages": turns}), redact=True, target_speaker="678")
    assert [message.target for message in messages] == [True, False, True]
    assert messages[0].speaker == messages[2].speaker != messages[1].speaker and "151" not in messages[0].speaker
    assert messages == read(
        lines({"system": "Mail a@b.org", "messages": turns}), redact=True, target_speaker=messages[0].speaker
    )
    assert messages[0].knowledge == ("Mail [email]",)


def test_prepare_warns_of_details_or_masks_and_counts_them(command, tmp_path):
    (tmp_path / "file").write_text("question,answer\nWhere?,@105845 @105846 see https://t.co/a\nWhen?,At noon.\n")
    arguments = "prepare", tmp_path / "file", "--out", tmp_path / "corpus"
    _, _, errors = command(*arguments)
    assert "warning: The texts hold 2 handle(s), 1 link(s)" in errors and "--redact" in errors
    _, _, errors = command(*arguments, "--redact")
    corpus = Corpus(tmp_path / "corpus")
    texts = {corpus.tokenizer.decode(corpus.pieces(node)) for node in range(len(corpus.nodes))}
    assert "[handle] [handle] see [link]" in texts and "warning" not in errors
    notes = json.loads((corpus.folder / "report.json").read_text())["notes"]
    assert {note["what"]: note["count"] for note in notes} == {"handle(s) are masked": 2, "link(s) are masked": 1}
