"""The system prompt that `finetune` trains under, and that `inspect` shows."""

import json
import signal
from functools import partial

import pytest

from fixtures import ROOT
from jobs import finished
from megaplato.config import Config, DataConfig
from megaplato.engine.signals import STOPPED
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare_files
from megaplato.storage.locate import stored_spec
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.tracking.wandb_log import public_config
from megaplato.training.finetuning.system_prompt import choose_system
from probes import signal_last_rank

PLATO = ROOT / "tests/stored/1/checked-model"
SYSTEM = 'It\'s "${x}" ??? \\${y}\n你好'


def log_of(folder, speaker):
    """A chat over twelve days, in which Bo speaks first."""
    turns = ("Bo", "are you coming"), (speaker, "omg yes"), (speaker, "at six")
    lines = (f"2024/03/{day}, 09:00 - {who}: {text} {day}\n" for day in range(13, 25) for who, text in turns)
    (folder / "log").write_text("".join(lines))
    return folder / "log"


@pytest.mark.parametrize(
    ("speaker", "options", "expected"),
    [
        ("Ana", [], "You are Ana."),
        ("小满", [], "你是小满。"),
        ("+44 7700 900123", ["--no-redact"], "You are a person in a chat."),
        ("assistant", [], None),
        ("Ana", ["--system", ""], None),
        ("Ana", ["--system", SYSTEM], SYSTEM),
    ],
)
def test_a_bot_of_one_person_is_told_who_it_is(command, chat_model, tmp_path, speaker, options, expected):
    code, output, errors = command("inspect", chat_model("qwen2")[1], log_of(tmp_path, speaker), "--json", *options)
    assert code == 0, errors
    assert ("no system prompt get" in errors) == bool(expected)
    ids = [row["id"] for row in json.loads(output.splitlines()[0])["rows"]]
    fed = open_tokenizer(chat_model("qwen2")[1]).decode_reply(ids)
    assert not expected or fed.startswith(f"<|im_start|>system\n{expected}<|im_end|>")


def test_a_prompt_that_cannot_work_is_refused(command, chat_model, tmp_path):
    code, _, errors = command("inspect", chat_model("qwen2")[1], log_of(tmp_path, "Ana"), "--system", "a <|im_end|>")
    assert code == 1 and "special tokens" in errors
    code, _, errors = command("inspect", PLATO, tmp_path / "log", "--system", "Be kind.")
    assert code == 1 and "needs a chat template" in errors


@pytest.mark.parametrize(
    ("inherited", "masks", "expected"),
    [
        ("You are Bo Li.", [], "You are Ana."),
        ("你是李娜。", [], "You are Ana."),
        ("You are a pirate.", [], "You are a pirate."),
        ("You are Bo, a nurse.", [], "You are Bo, a nurse."),
        (None, ["ana"], "You are a person in a chat."),
    ],
)
def test_neither_an_earlier_persons_name_nor_a_masked_one_is_kept(chat_model, tmp_path, inherited, masks, expected):
    reading = ReadOptions(tokenizer=open_tokenizer(chat_model("qwen2")[1]))
    prepare_files({"train": [log_of(tmp_path, "Ana")]}, tmp_path / "corpus", None, CorpusRecipe(reading))
    data = DataConfig(style="thread", labels="roles", system=inherited, path=str(tmp_path / "corpus"))
    choose_system(data, None, False, {}, masks)
    assert data.system == expected


def test_wandb_is_not_sent_it():
    config = Config()
    config.data.system = SYSTEM
    assert "system" not in public_config(config)["data"]


@pytest.mark.parallel
def test_a_run_keeps_its_prompt_and_hands_it_on(start, tmp_path):
    run, later, log = tmp_path / "run", tmp_path / "later", log_of(tmp_path, "Ana")
    stop = partial(signal_last_rank, signal.SIGTERM, 1)
    finished(start(run, "train.steps=2", "--system", SYSTEM, file=log, patch=stop), STOPPED)
    assert "another system prompt" in finished(start(run, "--system", "", file=log), 1)
    assert "Resuming after step 1" in finished(start(run, file=log))
    finished(start(later, "train.steps=1", file=log, source=run))
    assert stored_spec(run).sample_layout.system == stored_spec(later).sample_layout.system == SYSTEM
