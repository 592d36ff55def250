"""A system prompt is the knowledge of every reply of its chat. Memory must not grow with their product."""

import json
import subprocess
import sys

import pytest

from fixtures import chain
from megaplato.data.corpus import Corpus
from megaplato.ingest.preparing import vocabulary
from megaplato.ingest.preparing.prepare import prepare

# Linux counts the memory of a large parent, such as pytest, in its child's peak. So a small process stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "megaplato", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


@pytest.mark.parametrize("arguments", ["prepare", "prepare --merge-turns", "convert"])
def test_memory_does_not_grow_with_the_prompt_times_the_turns(tmp_path, arguments):
    def peak(turns):
        said = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(turns)]
        (tmp_path / "chat").write_text(json.dumps({"system": "be kind " * 12_500, "messages": said}))
        command = [sys.executable, "-c", PEAK, *arguments.split(), "chat"]
        return int(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)

    assert peak(2000) - peak(2) < 50 * 2**20  # a copy of the prompt for each reply would take 100 MB


def test_a_new_tokenizer_learns_from_a_bounded_amount_of_knowledge(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_KNOWLEDGE_CHARACTERS", 5000)
    train, learnt = vocabulary.LosslessTokenizer.train, []
    monkeypatch.setattr(
        vocabulary.LosslessTokenizer, "train", lambda texts, size: learnt.extend(texts) or train(texts, size)
    )
    chats = [chain(str(n), "hi", f"reply {n}") for n in range(100)]
    for number, (_, reply) in enumerate(chats):
        reply.knowledge = ("shared", f"prompt {number} " * 100)
    prepare({"train": [message for chat in chats for message in chat]}, tmp_path / "corpus", 300)
    assert 4000 < sum(len(text) for text in learnt if text.startswith("prompt")) < 6100
    corpus = Corpus(tmp_path / "corpus")
    for reply in corpus.replies["train"]:
        number = corpus.tokenizer.decode(corpus.token_ids(reply)).removeprefix("reply ")
        sentences = corpus.path_to_root(corpus.nodes["knowledge"][reply])
        assert [corpus.tokenizer.decode(each.token_ids) for each in sentences] == [f"prompt {number} " * 100, "shared"]
