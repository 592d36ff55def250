"""Replay: the starting model answers general prompts, and its answers are trained on beside the user's replies.

Chats alone teach a model to meet any question with a short, idle remark. Its own answers keep it answering, and teach
it nothing that it did not say already. They are a second corpus in the run folder, which is made again if it is lost.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from importlib.resources import files
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megaplato.config import Config, SampleLayout
from megaplato.data.corpus import CORPUS, Corpus
from megaplato.data.layouts import style_of
from megaplato.data.mixture import Mixture
from megaplato.errors import UserError
from megaplato.inference.loading import release_memory
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare
from megaplato.objectives import objective_class
from megaplato.permissions import bits_denied_by_files, withholding
from megaplato.planner.measuring import measure_samples
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder
from megaplato.terminal import with_progress
from megaplato.text.chinese import is_partly_chinese
from megaplato.text.message import Message
from megaplato.text.templates.constraints import ASSISTANT, USER
from megaplato.text.templates.writing import STRANGER
from megaplato.training.data import source_files

log = logging.getLogger(__name__)

_USUAL_SHARE, _LARGEST_SHARE = 0.12, 0.5
_ANSWER_TOKENS = 24  # the beginning of an answer decides whether it is one, so the rest is not worth its time
_FRAMING = 8  # about how many tokens a template adds to an exchange
_ENOUGH_EXCHANGES = 16  # a tiny corpus gets more than the usual share, to reach so many
_TRIAL_PROMPTS = 32  # a chat model ends at least one of this many answers, and a base model never does
_MOST_REPEATS = 8  # of one exchange in an epoch
_SURVEYED = 1024  # samples or replies, by which a corpus is judged


class _NoReplayError(Exception):
    """Replay is impossible. The message is the reason, as a clause."""


def provide_replay(config: Config, is_given: bool, saved: dict[str, Any], device: torch.device) -> float:
    """Leaves the replay in the run's folder, and returns the run's data.replay.

    `saved` has the keys of a run that has begun. A run that cannot have replay goes without, unless the key `is_given`.
    """
    folder, share = RunFolder(Path(config.run.dir)), config.data.replay if is_given else None
    if saved:
        began_with = saved.get("data.replay", 0.0)
        if share not in (None, began_with):
            raise UserError(
                f"The run in {folder} began with data.replay={began_with:g}, and stays as it is. Leave out that key to "
                "go on with it. For a new run, choose another --out."
            )
        if CORPUS.holds(folder.replay):
            return began_with
        share = began_with
    # PLATO and BERT have no answers to lose, and replay has no rejected replies to compare with.
    is_needed = style_of(config.data).is_templated and not objective_class(config.objective.name).comparisons
    if share == 0 or not (share or is_needed):
        return 0.0
    try:
        return _write_replay(config, share, device)
    except _NoReplayError as reason:
        if share:
            remedy = f"Restore {folder.replay} from a copy, or choose another --out" if saved else "Leave it out"
            raise UserError(f"data.replay={share:g} cannot be met, since {reason}. {remedy}.") from None
        log.info("Nothing is replayed, since %s.", reason)
        return 0.0


def _write_replay(config: Config, given: float | None, device: torch.device) -> float:
    """Returns the share. If none is `given`, it chooses one, and refuses a model that is no chat model."""
    if not style_of(config.data).is_templated:
        raise _NoReplayError("the model has no chat template")
    if objective_class(config.objective.name).comparisons:
        raise _NoReplayError(f"objective.name={config.objective.name} trains only on preferences")
    if config.data.reasoning:
        raise _NoReplayError("answers with no reasoning would contradict these replies")
    folder, corpus = RunFolder(Path(config.run.dir)), Mixture.open(config.data.path)
    prompts = general_prompts(with_chinese=_is_chinese(corpus.corpora[0]))
    exchange_tokens = np.mean([*map(len, corpus.tokenizer.encode(prompts))]) + _FRAMING + _ANSWER_TOKENS
    as_much = _input_tokens(config, corpus) / exchange_tokens  # so many exchanges have as many tokens as the corpus
    share = given or round(float(np.clip(_ENOUGH_EXCHANGES / as_much, _USUAL_SHARE, _LARGEST_SHARE)), 2)
    wanted = math.ceil(share * as_much)

    prompts = prompts[: max(wanted, _TRIAL_PROMPTS)]
    answers = _answers(prompts, config, device)
    release_memory()  # before the planner asks how much is free
    exchanges = [(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True) if answer.text.strip()]
    if not exchanges or (given is None and not any(answer.has_ended for _, answer in exchanges[:_TRIAL_PROMPTS])):
        raise _NoReplayError("the starting model does not answer as a chat model does")

    count = min(wanted, _MOST_REPEATS * len(exchanges))
    messages = _messages(islice(cycle(exchanges), count), config.data)
    with withholding(bits_denied_by_files(source_files(config, corpus))):
        prepare(
            {"train": messages}, folder.replay, corpus.tokenizer, CorpusRecipe(ReadOptions(redact=False), valid_share=0)
        )
    log.info(
        "An epoch also replays %s of the starting model's own answers, so it will still answer general questions, and "
        "partly in its old voice. That is data.replay=%g. With 0 it learns only your voice, and forgets more.",
        *(f"{count:,}", share),
    )
    return share


def general_prompts(*, with_chinese: bool) -> list[str]:
    """Returns the prompts, which a model wrote. Any prefix of the list is varied, and alternates the languages."""
    names = ["english.txt", "chinese.txt"] if with_chinese else ["english.txt"]
    lists = [(files(__package__) / "prompts" / name).read_text("utf-8").splitlines() for name in names]
    return [*filter(None, chain(*zip_longest(*lists)))]


def _is_chinese(corpus: Corpus) -> bool:
    replies = corpus.replies["train"]
    return is_partly_chinese(corpus.text_turn(node).text for node in replies[:: 1 + len(replies) // _SURVEYED].tolist())


def _input_tokens(config: Config, corpus: Mixture) -> float:
    """Estimates an epoch's input tokens, except the prefix that its samples share."""
    config = deepcopy(config)
    samples = measure_samples(config, corpus)
    if config.step_shape is None:
        raise _NoReplayError("no reply of the corpus can be trained on")
    size = samples.size("train")
    keys = samples.keys("train", samples.order("train", np.arange(min(size, _SURVEYED)), 0))
    return size * samples.target_counts(keys, config.data.sample_layout).mean() * config.step_shape.inputs_per_target


def _answers(prompts: list[str], config: Config, device: torch.device) -> list[Candidate]:
    """Returns the starting model's greedy answers, in its own sample layout but with the run's system prompt."""
    start = open_model(Path(config.init.path or ""))
    layout = replace(start.spec.sample_layout, system=config.data.system)
    start = replace(start, spec=replace(start.spec, sample_layout=layout))
    place = "cpu" if device.type == "cpu" else None  # which may be several GPUs
    try:
        responder = Responder.load(start, None, place, None, strategy="greedy", max_tokens=_ANSWER_TOKENS, think=False)
        requests = (request_for([prompt], None, (), (), responder.usual_speaker) for prompt in prompts)
        return [*map(best, with_progress("Answering general prompts", responder.candidates(requests), len(prompts)))]
    except UserError as error:
        raise _NoReplayError(f"the starting model cannot answer here. {str(error).removesuffix('.')}") from None


def _messages(exchanges: Iterable[tuple[str, Candidate]], layout: SampleLayout) -> Iterator[Message]:
    """Yields a thread of two messages for each exchange. In a group, the speakers are those that `chat` shows."""
    asker, answerer = (STRANGER, layout.speaker or ASSISTANT) if style_of(layout).shows_names else (USER, ASSISTANT)
    for number, (prompt, answer) in enumerate(exchanges):
        yield Message(str(number), "prompt", None, asker, prompt)
        yield Message(str(number), "answer", "prompt", answerer, answer.text)
