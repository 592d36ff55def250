import json

import pytest

from jobs import Job
from megaplato.ingest.chitchat import read_chitchat

QUIET = "wandb.mode=disabled", "log.every=1"


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Thirty short chats with an assistant."""
    texts = (message.text for message in read_chitchat() if len(message.text) < 50)
    roles = "user", "assistant", "user", "assistant"
    turns = ([{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)] for _ in range(30))
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": each}) for each in turns))
    return path


@pytest.fixture(scope="session")
def start(chat_model, chats):
    """Starts `finetune` on those chats."""

    def job(out, *arguments, file=chats, source=chat_model("qwen2")[0], ranks=1, patch=None):  # noqa: B008
        return Job(["finetune", file, "--from", source, "--out", out, *QUIET, *arguments], ranks, patch=patch)

    return job
