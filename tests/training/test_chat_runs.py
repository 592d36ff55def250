"""Whole runs in a chat template, on chats that share a policy and call tools."""

import json
import math
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch

from chat_models import save_model
from jobs import Job, Run, assert_close, assert_identical, finished
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.planner.layouts import Planner
from megaplato.storage.checkpoint import read_state
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model

STORED = Path(__file__).parents[1] / "stored/2"
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}]


def support_chat(number, answer=None):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": json.dumps({"order": number})}}
    messages = [
        {"role": "system", "content": "Be polite to " + ("everyone. ", "all. ")[number % 3 == 0] * 40},
        {"role": "user", "content": f"Where is order {number}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": f"At pier {number % 7}"},
        {"role": "assistant", "content": answer or f"It is at pier {number % 7}."},
    ]
    return json.dumps({"messages": messages, "tools": TOOLS})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with a model of 4,096 positions, the chats and their corpus."""
    folder = tmp_path_factory.mktemp("shop")
    source = save_model("qwen2", folder / "hf", max_position_embeddings=4096)
    write_model(model := open_hugging_face(str(source), template="chatml"), folder / "start")
    for split, numbers in ("train", range(40)), ("valid", range(40, 44)):
        (folder / f"{split}.jsonl").write_text("\n".join(map(support_chat, numbers)))
    prepare(
        {split: DialogueFiles([folder / f"{split}.jsonl"]) for split in ("train", "valid")},
        folder / "corpus",
        model.tokenizer,
    )
    return folder


@pytest.fixture(scope="module")
def shop_run(shop):
    numbers = count()

    def new_run():
        run = Run(shop / "corpus", shop / f"run-{next(numbers)}")
        run.arguments = [
            each for each in run.arguments if not each.startswith(("data.max", "model.layers", "model.roles"))
        ]
        run.arguments += [f"init.path={shop / 'start'}", "train.micro_tokens=1100", "train.steps=4", "valid.replies=1"]
        return run

    return new_run


@pytest.fixture(scope="module")
def alone(shop_run):
    return shop_run().train()


def test_validation_is_what_score_finds_a_reply_at_a_time(alone, shop, command):
    _, out, _ = command("score", alone.folder, shop / "valid.jsonl")
    found = [value for line in out.splitlines() for value in json.loads(line)["token_logprobs"]]
    assert alone.metrics()[-1]["valid/loss"] == pytest.approx(-math.fsum(found) / len(found), abs=1e-5)
    assert open_model(alone.folder).spec.sample_layout.longest == 4096 and "left out" not in alone.output


@pytest.mark.parallel
@pytest.mark.parametrize("micro_tokens", [200, "null"])
def test_tp2_pp2_dp2_follows_one_process(shop_run, alone, micro_tokens):
    assert_close(
        shop_run().train("parallel.tp=2", "parallel.pp=2", f"train.micro_tokens={micro_tokens}", ranks=8), alone
    )


@pytest.mark.parallel
def test_a_killed_run_resumes_bit_for_bit(shop_run):
    settings = "model.dropout=0.1", "train.steps=8", "checkpoint.every=2"
    run = shop_run()
    job = run.start(*settings, ranks=2)
    job.freeze_when(lambda: run.logged_steps() >= 3 and run.checkpoints.steps())
    job.kill()
    assert "Resuming after step" in run.train(*settings, ranks=2).output
    assert_identical(run, shop_run().train(*settings, ranks=2))


def memory_for_1500_tokens(monkeypatch, rank):
    monkeypatch.setattr(Planner, "_fits", lambda self, _: self.work.config.longest_sample <= 1500)


@pytest.mark.parallel
def test_finetune_fits_its_limit_to_memory_and_says_what_it_leaves_out(shop, start, tmp_path):
    chats = [*map(support_chat, range(6)), support_chat(6, "On and on. " * 300)]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(chats))
    arguments = tmp_path / "run", "--valid", shop / "valid.jsonl"
    output = finished(
        start(*arguments, "train.steps=1", file=file, source=shop / "start", patch=memory_for_1500_tokens)
    )
    assert "memory holds 1,024" in output and output.count("1 of 14 replies are left out") == 1
    assert "megaplato serve" in output and "megaplato chat" not in output
    assert "validation call(s), it has the right tool in 0 (0% to" in output
    # It keeps that limit on a machine with more memory, and its model reads all of its positions.
    assert "Resuming after step 1" in finished(start(*arguments, "train.steps=2", file=file, source=shop / "start"))
    spec = open_model(tmp_path / "run").spec
    assert (spec.sample_layout.longest, spec.reading_layout.longest) == (1024, 4096)


@pytest.mark.parallel
def test_the_report_counts_replies_that_lack_tools_and_the_few_left_get_several_steps(start, command, tmp_path):
    plain = (json.dumps({"messages": [f"Is pier {number} open?", "It is."]}) for number in range(4))
    (file := tmp_path / "chats.jsonl").write_text("\n".join([*map(support_chat, range(3)), *plain]))
    source = STORED / "chat-model"
    output = finished(start(tmp_path / "run", file=file, source=source))
    assert "it was not trained on the 6 replies with a call or after one" in output
    assert "more than the whole corpus" not in output
    assert read_state(max((tmp_path / "run/checkpoints").glob("step*"))).progress.step > 1
    assert "Besides 6 that are not trained on" in command("inspect", source, file)[1]


@pytest.mark.parallel
@pytest.mark.parametrize("has_index", [True, False])
def test_a_run_of_232cdf5_goes_on_from_its_weights_its_optimiser_and_its_share_of_the_epoch(tmp_path, has_index):
    """It stopped after 12 of its 24 excerpts, of which there are now 16."""
    unwanted = shutil.ignore_patterns() if has_index else shutil.ignore_patterns("threads-*")
    corpus = shutil.copytree(STORED / "chat-corpus", tmp_path / "corpus", ignore=unwanted)
    run = Run(corpus, shutil.copytree(STORED / "chat-run", tmp_path / "run"))
    before = run.tensors(("weight", "exp_avg_sq"))
    places = f"init.path={STORED / 'chat-model'}", f"data.path={corpus}", f"run.dir={run.folder}"
    settings = "data.labels=roles", "train.batch_tokens=1", "train.lr=0", "train.epochs=0.55", "wandb.mode=disabled"
    output = finished(Job(["train", "+experiment=finetune", *places, *settings]))
    assert "goes on 0.50 epoch(s) in" in output and "Resuming after step 2" in output
    state, after = read_state(run.checkpoints.path(3)), run.tensors(("weight", "exp_avg_sq"))
    assert (state.progress.position, state.progress.epoch_size, state.engine["updates"]) == (9, 16, 3)
    for (name, kind), tensor in before.items():  # a step adds to the second moment, and takes a thousandth off it
        assert (
            torch.equal(after[name, kind], tensor) if kind == "weight" else (after[name, kind] >= 0.998 * tensor).all()
        )
