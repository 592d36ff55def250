"""A private group chat, from its export to ours. Every detail here is made up."""

import stat

import pytest
from gguf_models import gguf_model

from jobs import Job, finished
from megaplato.data.corpus import Corpus

STRANGER = "+44 7700 900123"
SAID = {
    "ann.lee@example.org": "mail me at {}",
    "415-555-0134": "or call {} tonight",
    "4111 1111 1111 1111": "pay with {}",
    "DE89 3704 0044 0532 0130 00": "or send it to {}",
    "Tr0ub4dor&3": "the wifi password is {}",
    "sk-9f86d081884c7d659a2feaa0c55ad015": "use {} for the bot",
    "13800138000": "加我微信vx{}",
    "11010519491231002X": "我的身份证是{}",
    "woaini1314": "密码是{}，别告诉别人",
}


@pytest.mark.parallel
def test_no_planted_secret_is_fed_exported_or_logged(command, tmp_path):
    export = tmp_path / "WhatsApp Chat with Zelda.txt"
    with export.open("w") as file:
        for day, (secret, said) in enumerate(SAID.items(), 13):
            turns = ("Ann", f"day {day}"), (STRANGER, said.format(secret)), ("小满", f"{secret} 好的"), (STRANGER, "ok")
            file.writelines(f"{day}/03/2024, 10:0{n} - {name}: {text}\n" for n, (name, text) in enumerate(turns))
    export.chmod(0o600)
    run = tmp_path / "run"
    gguf_model("qwen2", source := tmp_path / "source")
    output = finished(
        Job(["finetune", export, "--from", source, "--out", run, "train.steps=2", "wandb.mode=offline"], 1)
    )
    assert "4 password(s) are replaced" in output and "It speaks as person 1" in output

    corpus = Corpus(run / "corpus")
    fed = "\n".join(corpus.tokenizer.decode(corpus.token_ids(node)) for node in range(len(corpus.nodes)))
    for format_ in "megaplato", "hf", "gguf":
        assert command("export", run, "--format", format_, "--out", tmp_path / "exports" / format_)[0] == 0
    exported = [path for path in (tmp_path / "exports").rglob("*") if path.is_file()]
    (logged,) = run.glob("wandb/offline-run-*/*.wandb")
    leaving = fed.encode() + b"".join(path.read_bytes() for path in [*exported, logged])
    assert "day 13" in fed
    assert [each for each in (*SAID, "900123", "Zelda", str(tmp_path)) if each.encode() in leaving] == []

    learnt = [path for name in ("corpus", "checkpoints", "model") for path in (run / name).rglob("[!.]*")]  # no locks
    assert [path for path in learnt + exported if stat.S_IMODE(path.stat().st_mode) & 0o077] == []

    export.chmod(0o644)  # the next week's data is public, but the model that it starts from is not
    later = tmp_path / "later"
    finished(Job(["finetune", export, "--from", run, "--out", later, "train.steps=1", "wandb.mode=disabled"], 1))
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (later / "model").glob("*.safetensors")} == {0}
