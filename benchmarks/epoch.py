"""Times an epoch over the same replies: as threads, in PLATO's layout, and as chat trainers batch them.

docs/performance.md has the method.
"""

import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import gpt2
import numpy as np
from stepping import Steps, StepSetup

from megaplato.config import Config
from megaplato.data.corpus import NODES, SAMPLES, TOKENS, Corpus, seal_corpus
from megaplato.data.trees import NONE
from megaplato.engine.job import Job
from megaplato.training.compose import compose_runs

PART_TOKENS = 50_000  # reply tokens in the subset that is timed
COMMON = ["model=small", "model.dropout=0.1", "train.batch_tokens=8192", "data.max_knowledge=0"]
THREADS, PLATO = "megaplato, threads", "megaplato, PLATO's layout"
BATCHES = 4, 8, 16  # batch sizes for the baseline, of which the fastest counts


@dataclass
class EpochTiming:
    steps: Steps
    tokens: int  # input tokens in the epoch, with no padding
    targets: int  # tokens in the loss. A path to each leaf counts those of a shared prefix several times
    processed: int = 0
    seconds: float = 0.0


def write_part(corpus: Corpus, folder: Path) -> Corpus:
    """Writes and returns a copy of the corpus whose training replies are those of some random threads."""
    parents = corpus.nodes["parent"]
    roots = np.where(parents == NONE, np.arange(len(parents)), parents)
    while (roots != roots[roots]).any():
        roots = roots[roots]
    replies = corpus.replies["train"]
    ranks = np.random.default_rng(0).permutation(len(roots))[roots[replies]]
    order = ranks.argsort()
    last = min(corpus.nodes["length"][replies[order]].cumsum().searchsorted(PART_TOKENS), len(order) - 1)
    for name in TOKENS, NODES, *SAMPLES.values():
        shutil.copyfile(corpus.folder / name, folder / name)
    replies[ranks <= ranks[order[last]]].tofile(folder / SAMPLES["train"])
    seal_corpus(folder, corpus.tokenizer, {"highest_role": NONE, "has_knowledge": False})
    return Corpus(folder)


def paths_to_leaves(corpus: Corpus, longest: int) -> list[gpt2.TokenSequence]:
    """Returns a sequence for each leaf, with all except its root in the loss. One that is too long is truncated."""
    replies = corpus.replies["train"]
    found = []
    for leaf in np.setdiff1d(replies, corpus.nodes["parent"][replies]).tolist():
        turns = [
            [corpus.tokenizer.opening, *turn.token_ids, corpus.tokenizer.closing] for turn in corpus.path_to_root(leaf)
        ]
        tokens = [token for turn in reversed(turns) for token in turn][:longest]
        found.append(gpt2.TokenSequence(tokens, min(len(turns[-1]), len(tokens) - 1)))
    return found


def baseline(config: Config, corpus: Corpus, size: int) -> EpochTiming:
    """Returns the GPT-2 baseline. It sorts all paths by length, which pads less than transformers' own sampler."""
    paths = sorted(paths_to_leaves(corpus, config.data.longest), key=lambda path: -len(path.tokens))
    batches = [paths[start : start + size] for start in range(0, len(paths), size)]
    epoch = [batches[at] for at in np.random.default_rng(0).permutation(len(batches))]
    warm_up = [batches[0]] * -(-config.train.batch_tokens // sum(len(path.tokens) - 1 for path in batches[0]))
    tokens = sum(len(path.tokens) - 1 for path in paths)
    targets = sum(token != corpus.tokenizer.opening for path in paths for token in path.tokens[path.first_target :])
    return EpochTiming(gpt2.steps(config, corpus, warm_up + epoch), tokens, targets)


def ours(config: Config, job: Job) -> EpochTiming:
    setup = StepSetup(config, job)
    first_step, size = next(setup.loader.steps(0, setup.loader.epoch_size)).position, setup.loader.epoch_size
    keys, lengths = setup.loader.at(np.arange(size))
    targets = setup.corpus.target_counts(keys[lengths > 0], config.data.sample_layout)
    return EpochTiming(setup.engine_steps([first_step, size]), int(lengths.sum()), int(targets.sum()))


def compare_epochs(whole: Path, job: Job) -> None:
    with tempfile.TemporaryDirectory() as folder:
        corpus = write_part(Corpus(whole), Path(folder))
        threads = compose_runs([*COMMON, f"data.path={folder}", "data.style=thread"]).whole
        plato = compose_runs([*COMMON, f"data.path={folder}"]).whole
        baselines = {
            f"GPT-2, a path to each leaf, batches of {size}": baseline(threads, corpus, size) for size in BATCHES
        }
        sides = {THREADS: ours(threads, job), PLATO: ours(plato, job), **baselines}
        for side in sides.values():
            next(side.steps)  # a step before the epoch, which warms the allocator
        while unfinished := [side for side in sides.values() if side.processed < side.tokens]:
            side = min(unfinished, key=lambda side: side.processed / side.tokens)  # so that all meet the same noise
            started = time.perf_counter()
            side.processed += next(side.steps)[0]
            side.seconds += time.perf_counter() - started
        replies = corpus.replies["train"]
        reply_tokens = (corpus.nodes["length"][replies] + 1).sum()

    best = min(side.seconds for side in baselines.values())
    print(f"An epoch over {len(replies):,} replies, with {reply_tokens:,} tokens")
    print(f"{'rows':>54}{'targets':>10}{'seconds':>10}{'rows/s':>10}{'x best GPT-2':>14}")
    for name, side in sides.items():
        speed = f"{side.seconds:10.1f}{side.tokens / side.seconds:10,.0f}{best / side.seconds:14.2f}"
        print(f"{name:44}{side.tokens:10,}{side.targets:10,}{speed}")
