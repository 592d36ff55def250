import pytest

from megaplato.data.corpus import Corpus


@pytest.fixture
def learnt(command, tmp_path):
    """The speakers whose turns `prepare` learns from a table of these threads."""

    def learnt(threads, *options):
        rows = [f"{n},{name},{name} says {turn}" for n, names in enumerate(threads) for turn, name in enumerate(names)]
        (tmp_path / "file.csv").write_text("\n".join(["conversation_id,speaker,text", *rows]))
        code, _, errors = command("prepare", tmp_path / "file.csv", "--out", tmp_path / "corpus", *options)
        assert not code, errors
        corpus = Corpus(tmp_path / "corpus")
        texts = [corpus.tokenizer.decode(corpus.token_ids(node)) for nodes in corpus.replies.values() for node in nodes]
        return {text.partition(" says")[0] for text in texts}

    return learnt


@pytest.mark.parametrize("pair", [("user", "assistant"), ("user", "model"), ("Human", "AI"), ("Ann", "Assistant")])
def test_only_the_assistant_is_learnt(learnt, pair):
    assert learnt([pair * 2]) == {pair[1]}


def test_a_user_whom_nobody_answers_is_not_learnt_but_people_among_themselves_are(learnt):
    assert learnt([("user", "assistant"), ("user", "user"), ("Ann", "Claude", "Bo")]) == {"assistant", "Claude", "Bo"}


@pytest.mark.parametrize(
    ("options", "speakers"),
    [(("--target-speaker", "."), {"user", "assistant"}), (("--target-if", "speaker=user"), {"user"})],
)
def test_the_user_may_choose_otherwise(learnt, options, speakers):
    assert learnt([("user", "assistant") * 2], *options) == speakers
