import pytest

from fixtures import knover_corpus, knover_layout, knover_tokenizer, reference_json, samples_of
from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.sample import Turn

CASES = reference_json("reader.json") + [
    reference_json(f"{name}/expected.json") | {"file": f"{name}/input.tsv"}
    for name in ("stage1", "xl", "latent", "nsp")
]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_ids_equal_knovers(case, tmp_path):
    corpus = knover_corpus(case["file"], tmp_path / "corpus", case["options"].get("do_lower_case", False))
    for sample, record in zip(samples_of(corpus, knover_layout(case["options"])), case["records"], strict=True):
        assert sample[:3] == (record["token_ids"], record["type_ids"], record["pos_ids"])
        assert sample.prefix == record["tgt_start_idx"]
        if case["options"].get("use_role"):
            assert sample.roles == record["role_ids"]


@pytest.mark.parametrize(
    ("speakers", "roles"),
    [("abcab", [1, 0, 2, 1]), ("aaab", [1, 1, 1]), ("abca", [0, 2, 1]), ([None] * 5, [0, 1, 0, 1])],
)
def test_roles_count_back_from_the_responder(speakers, roles):
    *context, reply = (Turn([9], speaker) for speaker in speakers)
    sample = style_of(SampleLayout()).lay_out(reversed(context), reply, [], knover_tokenizer())
    assert sample.roles[1 : sample.prefix : 2] == roles


def test_a_sample_with_no_room_for_its_last_turn_is_skipped():
    layout, tokenizer = SampleLayout(max_context=5), knover_tokenizer()
    assert style_of(layout).lay_out([Turn([9] * 3)], Turn([8]), [], tokenizer).tokens == [1, 9, 9, 9, 2, 1, 8, 2]
    assert style_of(layout).lay_out([Turn([9] * 4), Turn([7])], Turn([8]), [], tokenizer) is None
