import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fixtures import REFERENCE, TOKENIZER, knover_tokenizer
from megaplato.errors import UserError
from megaplato.text.tokenizers import load_tokenizer
from megaplato.text.tokenizers.hugging_face import BertTokenizer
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


@given(st.lists(st.text() | st.sampled_from(["", "a▁b", "▁"])))
def test_joined_ids_are_those_of_each_text(tokenizer, texts):
    for each in tokenizer, TOKENIZER:
        ids, lengths = each.encode_joined(texts)
        alone = [each.encode([text])[0] for text in texts]
        assert (ids.tolist(), lengths) == ([id_ for own in alone for id_ in own], [len(own) for own in alone])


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


DAMAGE = {
    "empty": lambda content: b"",
    "cut in half": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "its second half zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "other JSON": lambda content: b"[1]",
    "missing": None,
}
FILES = ["own settings.json", "own spm.model", "knover settings.json", "knover spm.model", "knover vocab.txt"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", [*FILES, "bert tokenizer.json"])
def test_a_damaged_file_is_named(tmp_path, tokenizer, file, damage):
    kind, name = file.split()
    bert = BertTokenizer.from_json(tokenizers.BertWordPieceTokenizer(str(REFERENCE / "plato1/vocab.txt")).to_str())
    {"own": tokenizer, "knover": knover_tokenizer(), "bert": bert}[kind].save(tmp_path)
    path = tmp_path / "tokenizer" / name
    if DAMAGE[damage]:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(UserError, match=f"tokenizer/{name} is (damaged|missing)"):
        load_tokenizer(tmp_path)


def test_a_sentencepiece_model_that_is_cut_anywhere_is_refused(tmp_path, tokenizer):
    """Cut between two pieces, it is still a valid protocol buffer."""
    tokenizer.save(tmp_path)
    whole = tokenizer.files["spm.model"]
    for length in range(len(whole) - 400, len(whole)):
        (tmp_path / "tokenizer/spm.model").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"spm\.model is damaged"):
            load_tokenizer(tmp_path)
