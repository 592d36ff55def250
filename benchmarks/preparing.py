"""Times `prepare` and the loader on generated Pushshift dumps of two sizes. docs/performance.md has the method.

python benchmarks/preparing.py [SMALL LARGE]
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from sentencepiece import SentencePieceProcessor

from megaplato.config import GB
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.containers.file import zstd
from megaplato.ingest.database import cores
from megaplato.ingest.preparing.prepare import prepare

FILES = 4
OPEN_THREADS = 2000
COMMENT = (
    '{{"subreddit":"forum{forum}","author_flair_css_class":null,"created_utc":{time},"score":3,"ups":3,"body":{body},'
    '"controversiality":0,"link_id":"t3_{thread:x}","stickied":false,"subreddit_id":"t5_6","gilded":0,'
    '"retrieved_on":1473821517,"distinguished":null,"author_flair_text":null,"author":"user{author}",'
    '"parent_id":"{parent}","edited":false,"id":"{id:x}"}}\n'
)
SUBMISSION = '{{"id":"{thread:x}","title":{body},"selftext":"","subreddit":"forum{forum}","author":"user{author}"}}\n'


def bodies(sentences: list[str], count: int) -> Iterator[str]:
    """Yields comments made of real sentences, about 200 characters each."""
    random = np.random.default_rng(0)
    for start in range(0, count, 10_000):
        for picks in random.integers(len(sentences), size=(min(10_000, count - start), 4)).tolist():
            yield " ".join(sentences[pick] for pick in picks[: 1 + picks[0] % 4])


def write_dumps(folder: Path, sentences: list[str], count: int) -> None:
    """Writes Pushshift dumps whose threads of about 20 comments interleave and cross files. Submissions come last."""
    folder.mkdir()
    random, texts = np.random.default_rng(1), enumerate(bodies(sentences, count))
    threads: list[list[str]] = [[] for _ in range(OPEN_THREADS)]
    with zstd.open(folder / "RS.zst", "wt", level=1) as submissions:
        for month in range(FILES):
            size = count // FILES
            draws = random.integers(2**30, size=size).tolist()
            with zstd.open(folder / f"RC_{month}.zst", "wt", level=1) as comments:
                for draw, (number, text) in zip(draws, islice(texts, size), strict=True):
                    ids, author = threads[draw % OPEN_THREADS], draw % 99_991
                    if not ids or draw % 23 == 0:
                        ids[:] = [f"t3_{number:x}"]
                        title = json.dumps(sentences[draw % len(sentences)])
                        submissions.write(
                            SUBMISSION.format(thread=number, body=title, forum=number % 50, author=author)
                        )
                    thread, parent = int(ids[0][3:], 16), ids[draw % 1009 % len(ids)]
                    fields = {"thread": thread, "forum": thread % 50, "parent": parent, "author": author}
                    comments.write(COMMENT.format(id=number, time=number, body=json.dumps(text), **fields))
                    ids.append(f"t1_{number:x}")


def time_prepare(*arguments: str | Path) -> tuple[float, float]:
    """Runs `prepare`, and returns its seconds and its peak resident memory in GB, summed over its processes."""
    command = [Path(sys.executable).with_name("megaplato"), "prepare", *arguments]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit("prepare failed.")
    return time.perf_counter() - started, peak / GB


def time_encoding(tokenizer: Path, texts: Iterator[str]) -> float:
    processor, seconds = SentencePieceProcessor(str(tokenizer / "tokenizer/spm.model")), 0.0
    while batch := list(islice(texts, 2**15)):
        started = time.perf_counter()
        processor.encode_as_numpy(batch, num_threads=cores())
        seconds += time.perf_counter() - started
    return seconds


def time_loader(corpus: Path) -> tuple[float, float, float]:
    """Returns the seconds and private MB to reach a run's first step, and the seconds to resume deep in an epoch."""
    from megaplato.data.loader import Loader, ReplicaShare
    from megaplato.data.mixture import Mixture
    from megaplato.model.spec import ModelSpec
    from megaplato.objectives import objective_of
    from megaplato.training.compose import compose_runs

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    config, before, started = compose_runs(["data.max_context=256"]).whole, private(), time.perf_counter()
    mixture, layout = Mixture.open(str(corpus)), config.data.sample_layout
    objective = objective_of(ModelSpec.of(config.model, layout, mixture.tokenizer.size, config.objective))
    loader = Loader(mixture, "train", layout, config.seed, objective, config.train.batch_tokens, 4096, ReplicaShare())
    loader.check()  # a run calls this and the next line too
    loader.epoch()
    next(loader.steps(0, None))
    opened, memory = time.perf_counter(), private() - before
    next(loader.steps(loader.epoch_size * 99 // 10, None))
    return opened - started, memory / 2**20, time.perf_counter() - opened


def data_wait(corpus: Path, run: Path) -> float:
    """Returns the share of step time spent waiting for data, for the tiny model, whose steps are the shortest."""
    overrides = [
        "model=tiny",
        "data.max_context=256",
        "train.steps=22",
        "train.warmup=1",
        "log.every=2",
        "valid.samples=8",
    ]
    command = [str(Path(sys.executable).with_name("megaplato")), "train", *overrides, "wandb.mode=disabled"]
    subprocess.run([*command, f"data.path={corpus}", f"run.dir={run}"], check=True, capture_output=True)
    lines = [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]
    return float(np.mean([line["perf/data_wait"] for line in lines[1:]]))


def main(small: str = "500000", large: str = "5000000") -> None:
    sentences = [message.text for message in read_chitchat() if 30 <= len(message.text) <= 200]
    with tempfile.TemporaryDirectory() as folder:
        scratch, times = Path(folder), []
        prepare({"train": islice(read_chitchat(), 40_000)}, scratch / "tokenizer", None)
        for count in int(small), int(large):
            dumps, corpus = scratch / f"dumps-{count}", scratch / f"corpus-{count}"
            write_dumps(dumps, sentences, count)
            seconds, memory = time_prepare(dumps, "--tokenizer", scratch / "tokenizer", "--out", corpus)
            encoding = time_encoding(scratch / "tokenizer", bodies(sentences, count))
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                start, private, resume = fresh.apply(time_loader, [corpus])
            times.append(seconds)
            print(f"{count:,} comments")
            print(f"  prepare: {seconds:.1f} s, with a peak of {memory:.2f} GB")
            print(f"  SentencePiece alone: {encoding:.1f} s, so prepare has {encoding / seconds:.2f} of its speed")
            print(f"  loader: first step after {start:.2f} s and {private:.0f} MB; resumed step after {resume:.3f} s")
        print(
            f"prepare takes {times[1] / times[0]:.1f} times as long for {int(large) / int(small):g} times the comments"
        )
        print(f"Waiting for data: {data_wait(corpus, scratch / 'run'):.2%} of a step")


if __name__ == "__main__":
    main(*sys.argv[1:])
