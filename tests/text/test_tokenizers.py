import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fixtures import knover_tokenizer
from megaplato.text.tokenizers import load_tokenizer
from megaplato.text.tokenizers.lossless import LosslessTokenizer

SPECIAL_LOOKING = ["<s>", "</s>", "<unk>", "[MASK]", "<0x41>", "[SEP]"]


@pytest.fixture(scope="module")
def tokenizer():
    """Trained on text that is full of what looks like special tokens."""
    return LosslessTokenizer.train([f"你好，世界！ {word} a{word}b ▁ {word}" for word in SPECIAL_LOOKING] * 50, 400)


@settings(max_examples=400)
@given(st.lists(st.text() | st.sampled_from([*SPECIAL_LOOKING, " ", "  ", "▁", "\n", "\t"])).map("".join))
@example("你好，“世界”！？…… ＡＢＣ１２３ 👩‍👩‍👧 e\u0301 \ufffd \ufeff \x00 \u2585")
def test_decoding_gives_back_the_text_and_no_text_is_special(tokenizer, text):
    (ids,) = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.unknown, tokenizer.opening, tokenizer.closing, tokenizer.mask} & {*ids}


def test_the_size_counts_every_id(corpus):
    assert corpus.tokenizer.size == 503


def test_more_characters_than_ids():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    tokenizer = LosslessTokenizer.train([text, text[:100] * 20], 400)
    assert tokenizer.size == 400 and tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_knover_is_lossy_and_survives_saving(tmp_path):
    knover_tokenizer(lower_case=True).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode(["  The  café — it’s\u200b ﬁne"])[0]) == "the cafe - it's fine"
    assert tokenizer.fingerprint == knover_tokenizer(lower_case=True).fingerprint != knover_tokenizer().fingerprint
