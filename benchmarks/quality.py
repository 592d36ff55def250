"""Measures what a fine-tune of SmolLM2-135M-Instruct learns and forgets, against other settings and TRL.

    python benchmarks/quality.py FILE UNSEEN_FILE [--target-speaker REGEX] [--sides NAME...]

It takes many minutes, so each side's results are kept in runs/quality/, and are not measured again.
docs/results.md has the method.
"""

import json
import re
import shutil
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetuning import sequences_of, validation_loss
from transformers import logging
from turns import TimedCommand, run_interleaved

from megaplato.data.corpus import Corpus
from megaplato.evaluation.comparison.figures import compare
from megaplato.evaluation.comparison.results import TaskResults, run_tasks
from megaplato.evaluation.comparison.tasks import ComparisonTasks, choose_tasks
from megaplato.evaluation.dialogues import read_entries
from megaplato.inference.responder import Responder
from megaplato.ingest.options import ReadOptions
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.weights import StoredModel
from megaplato.storage.locate import open_model
from megaplato.terminal import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Row = dict[str, Any]

TRL_DEFAULTS: Row = {"bf16": True, "gradient_checkpointing": True, "max_length": 1024, "num_train_epochs": 3, "rank": 0}
# With no activation checkpointing or padding, TRL processes more tokens in its time. Two sequences a step give it more
# steps.
TRL_TUNED = TRL_DEFAULTS | {"gradient_checkpointing": False, "max_length": None, "per_device_train_batch_size": 1}
TRL_TUNED |= {"gradient_accumulation_steps": 2}
LEARNING_RATES = 5e-5, 1e-4, 2e-4, 4e-4, 8e-4
KL_WEIGHT = 0.3
SHOWN_REPLIES = 3


@dataclass
class QualityBenchmark:
    file: Path
    unseen: Path
    target_speaker: str | None
    scratch: Path

    @property
    def kept(self) -> Path:
        return Path("runs/quality", self.file.name.partition(".")[0])

    @cached_property
    def start(self) -> StoredModel:
        return open_hugging_face(MODEL)

    def row(self, name: str) -> Row:
        path = self.kept / f"{name}.json"
        if not path.exists():
            print(f"Measuring {name}.", flush=True)
            self._keep(name, SIDES[name](self))
        return dict(json.loads(path.read_text()))

    def _keep(self, name: str, row: Row) -> None:
        self.kept.mkdir(parents=True, exist_ok=True)
        (self.kept / f"{name}.json").write_text(json.dumps(row, indent=1))

    def _started(self, keys: Sequence[str]) -> tuple[TimedCommand, Path]:
        run = Path(tempfile.mkdtemp(dir=self.scratch), "run")
        options = [f"--target-speaker={self.target_speaker}"] if self.target_speaker else []
        command = sys.executable, "-m", "megaplato", "finetune", self.file.resolve(), f"--from={MODEL}", f"--out={run}"
        return TimedCommand([*command, *options, *keys, "wandb.mode=disabled"], cwd=self.scratch), run

    def _row_of(self, side: TimedCommand, run: Path) -> Row:
        """Returns a finished run's results.

        Its seconds cover writing the replay, and the steps, validations and saves.
        """
        replaying = sum(at - side.lines_with("Indexing")[0][0] for at, _ in side.lines_with("also replays"))
        row: Row = {"seconds": replaying + side.step_seconds, "seconds_after": side.seconds - side.validations[-1][0]}
        row |= {"steps": steps_of(side), "output": [line for _, line in side.lines_with("")]}
        row |= self.measured(open_model(run))
        shutil.rmtree(run)
        return row

    def finetuned(self, *keys: str) -> Row:
        side, run = self._started(keys)
        side.run(None)
        return self._row_of(side, run)

    def by_default(self) -> Row:
        """Measures the defaults, interleaved with a run of as many epochs and no replay, so that their times compare.

        It keeps the token sequences, for TRL to train on.
        """
        ours, run = self._started([])
        epochs = re.findall(r"train\.epochs=\d+", ours.run_until("train.epochs="))
        without = self._started(["data.replay=0", *epochs])
        without[0].run_until("Chosen for")
        run_interleaved([ours, without[0]])
        self._keep("no-replay", self._row_of(*without))
        layout, corpus = open_model(run).spec.sample_layout, Corpus(run / "corpus")
        sequences = {split: sequences_of(corpus, split, layout) for split in ("train", "valid")}
        return self._row_of(ours, run) | sequences | {"layout": vars(layout)}

    def trl(self, settings: dict[str, Any]) -> Row:
        """Trains with TRL into the scratch folder, and measures only the loss on megaplato's validation split."""
        file, out = self.scratch / "sequences.jsonl", Path(tempfile.mkdtemp(dir=self.scratch))
        ours = self.row("default")
        file.write_text("\n".join(map(json.dumps, ours["train"])))
        side = TimedCommand(
            [sys.executable, Path(__file__).with_name("trl_peer.py"), MODEL, file, out, json.dumps(settings)]
        )
        side.run(None)
        loss, steps = validation_loss(out, ours["valid"]), steps_of(side)
        print(f"  {steps} steps in {side.step_seconds:.0f} s, validation loss {loss:.4f}: {settings}", flush=True)
        return {"seconds": side.step_seconds, "steps": steps, "loss": loss, "settings": settings, "out": str(out)}

    def trl_measured(self, row: Row) -> Row:
        model = open_hugging_face(row["out"])
        layout = replace(model.spec.sample_layout, **self.row("default")["layout"])
        model = replace(model, spec=replace(model.spec, sample_layout=layout), history=({"steps": row["steps"]},))
        return row | self.measured(model)

    def trl_in_our_time(self, settings: dict[str, Any]) -> Row:
        return self.trl(settings | {"seconds": self.row("default")["seconds"]})

    def trl_tuned(self) -> Row:
        """Tunes TRL's learning rate: from the middle one in each direction, while the validation loss falls."""
        middle = len(LEARNING_RATES) // 2
        best = self.trl_in_our_time(TRL_TUNED | {"learning_rate": LEARNING_RATES[middle]})
        for lrs in LEARNING_RATES[:middle][::-1], LEARNING_RATES[middle + 1 :]:
            if best["settings"]["learning_rate"] != LEARNING_RATES[middle]:
                break
            for lr in lrs:
                if (row := self.trl_in_our_time(TRL_TUNED | {"learning_rate": lr}))["loss"] >= best["loss"]:
                    break
                best = row
        return self.trl_measured(best)

    def with_kl(self) -> Row:
        """Trains with a KL penalty. megaplato has none, so TRL does it, for two epochs at megaplato's learning rate."""
        settings = TRL_TUNED | {"learning_rate": 1e-4, "num_train_epochs": 2, "kl": KL_WEIGHT}
        return self.trl_measured(self.trl(settings))

    def measured(self, model: StoredModel) -> Row:
        """Evaluates a model as `evaluate --against` does."""
        reading = ReadOptions(target_speaker=self.target_speaker)
        tasks = choose_tasks(read_entries([self.unseen], reading, model), [self.start, model])
        before, after = map(results_of, (self.start, model), tasks)
        replies = [
            {"message": next(each.utterance.history()).text, "true": each.utterance.text, "reply": written.text}
            for each, written in zip(after.tasks.rewritten, after.written, strict=True)
        ]
        answers = dict(zip((each.text for each in after.tasks.questions), after.answers, strict=True))
        return {"figures": compare(before, after), "replies": replies, "answers": answers}


def steps_of(side: TimedCommand) -> int:
    """Returns a side's number of steps, from its last validation line, which begins with "step N,"."""
    return int(side.validations[-1][1].split()[1].rstrip(","))


def results_of(model: StoredModel, tasks: ComparisonTasks) -> TaskResults:
    return run_tasks(Responder.load(model, None, None, None), tasks)


def with_keys(*keys: str) -> Callable[[QualityBenchmark], Row]:
    return lambda benchmark: benchmark.finetuned(*keys)


SIDES: dict[str, Callable[[QualityBenchmark], Row]] = {
    "default": QualityBenchmark.by_default,
    "no-replay": with_keys("data.replay=0"),
    "trl": lambda benchmark: benchmark.trl_measured(benchmark.trl_in_our_time(TRL_DEFAULTS)),
    "trl-tuned": QualityBenchmark.trl_tuned,
    # The other ways to limit forgetting, each in place of replay.
    "low-rate": with_keys("data.replay=0", "train.lr=2e-5"),
    "lora": with_keys("data.replay=0", "lora.rank=16"),
    "kl": QualityBenchmark.with_kl,
}


def cells(name: str, row: Row) -> tuple[str, ...]:
    figures = row["figures"]
    bits, questions = figures["prediction"]["bits_per_byte"], figures["questions"]["English"]
    low, high = bits["difference"]["interval"]
    return (
        *(name, f"{row['seconds']:.0f}", str(row["steps"]), f"{bits['before']:.3f}", f"{bits['after']:.3f}"),
        f"{-bits['difference']['value']:.3f} ± {(high - low) / 2:.3f}",
        f"{questions['kept']} of {questions['right_before']} ({questions['kept_share']['value']:.0%})",
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("unseen", type=Path)
    parser.add_argument("--target-speaker")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES)[:4])
    given = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = QualityBenchmark(given.file, given.unseen, given.target_speaker, Path(scratch))
        rows = {name: benchmark.row(name) for name in given.sides}
    headings = "", "seconds", "steps", "bits per byte before", "after", "gain", "questions kept"
    print(table([headings, *(cells(name, row) for name, row in rows.items())]))
    for name, row in rows.items():
        print(f"\nThe first replies of {name}:")
        for reply in row["replies"][:SHOWN_REPLIES]:
            print(json.dumps(reply, ensure_ascii=False))


if __name__ == "__main__":
    main()
