"""Replay: the starting model answers general prompts, and its answers are learnt again beside the user's replies.

Chats alone teach a model to meet any question with a short, idle remark. Its own answers keep it answering, and teach
it nothing that it did not say already. They are a second corpus in the run folder, which is made again if it is lost.
"""

import gc
import logging
from collections.abc import Iterator
from copy import deepcopy
from importlib.resources import files
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megaplato.config import Config
from megaplato.data.corpus import CORPUS, TOKENS, Corpus
from megaplato.data.mixture import Mixture
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.responder import Responder, best
from megaplato.ingest.options import Reading
from megaplato.ingest.preparing.prepare import Recipe, prepare
from megaplato.permissions import shut_out_of, withholding
from megaplato.planner.measuring import measure_samples
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder
from megaplato.text.chinese import han_count
from megaplato.text.message import Message
from megaplato.text.templates.demands import ASSISTANT, USER

log = logging.getLogger(__name__)

USUAL_SHARE = 0.12
_ANSWER_TOKENS = 24  # the beginning of an answer decides whether it is one, so the rest is not worth its time
_FRAMING = 8  # about how many tokens a template adds to an exchange
_LEAST_PROMPTS = 32
_MOST_REPEATS = 8  # of one answer in an epoch
_LEAST_ENDED = 0.05  # the share of its answers that a chat model ends within those tokens, at least
_SURVEYED = 1024  # samples or replies, by which a corpus is judged
_CHINESE_SHARE = 0.1  # of the replies, above which Chinese prompts are replayed too


class _Exchange(NamedTuple):
    prompt: str
    answer: str
    has_ended: bool


def provide_replay(config: Config, is_given: bool, saved: dict[str, Any], device: torch.device) -> float:
    """Leaves the replay in the run's folder, and returns the run's data.replay.

    `saved` has the keys of a run that has begun. Unless the user has given the key, a run that cannot have replay goes
    without.
    """
    folder = RunFolder(Path(config.run.dir))
    share = config.data.replay if is_given else USUAL_SHARE
    if saved:
        began_with = saved.get("data.replay", 0.0)
        if is_given and share != began_with:
            raise UserError(
                f"The run in {folder} began with data.replay={began_with:g}, and stays as it is. Leave out that key to "
                "go on with it. For a new run, choose another --out."
            )
        if began_with and not CORPUS.holds(folder.replay):
            _write_replay(config, began_with, device, is_required=True)
        return began_with
    if not share or not (is_given or config.data.is_templated):
        return 0.0
    try:
        _write_replay(config, share, device, is_required=is_given)
    except _NoReplayError as error:
        if is_given:
            raise
        log.info("%s", error)
        return 0.0
    return share


class _NoReplayError(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"Nothing can be replayed, since {reason}. That is data.replay=0.")


def _write_replay(config: Config, share: float, device: torch.device, *, is_required: bool) -> None:
    if not config.data.is_templated:
        raise _NoReplayError("the model has no chat template")
    if config.data.reasoning:
        raise _NoReplayError("answers without reasoning would contradict these replies")
    folder, own = RunFolder(Path(config.run.dir)), Mixture.open(config.data.path)
    prompts = general_prompts(with_chinese=_is_chinese(own.corpora[0]))
    mean_tokens = np.mean([*map(len, own.tokenizer.encode(prompts))]) + _FRAMING + _ANSWER_TOKENS
    count = max(_LEAST_PROMPTS, round(share * _fed_tokens(config, own) / mean_tokens))

    log.info("The starting model answers %d general prompts.", min(count, len(prompts)))
    exchanges = [each for each in _answered(prompts[:count], config, device) if each.answer.strip()]
    gc.collect()  # the model is gone before the planner asks for free memory
    torch.cuda.empty_cache()
    ended = sum(each.has_ended for each in exchanges)
    if not exchanges or (not is_required and ended < _LEAST_ENDED * len(exchanges)):
        raise _NoReplayError("the starting model does not answer as a chat model does")

    repeated = islice(
        cycle(exchanges), min(count, _MOST_REPEATS * len(prompts)) if count > len(prompts) else len(exchanges)
    )
    recipe = Recipe(Reading(redact=False), valid_share=0)
    with withholding(shut_out_of([folder.corpus / TOKENS, *Path(config.init.path or "").rglob("*.json")])):
        prepare({"train": _messages(repeated, config.data.speaker)}, folder.replay, own.tokenizer, recipe)
    log.info("Its answers are learnt too, so that it keeps what it knows. data.replay=0 leaves them out.")


def general_prompts(*, with_chinese: bool) -> list[str]:
    """A model wrote them for megaplato. Any beginning of the list is varied, and has both languages alike."""
    names = ["english.txt", "chinese.txt"] if with_chinese else ["english.txt"]
    lists = [files(__package__).joinpath("prompts", name).read_text("utf-8").splitlines() for name in names]
    return [*filter(None, chain(*zip_longest(*lists)))]


def _is_chinese(corpus: Corpus) -> bool:
    replies = corpus.replies["train"]
    surveyed = replies[:: 1 + len(replies) // _SURVEYED].tolist()
    return sum(han_count(corpus.text_turn(node).text) > 0 for node in surveyed) > _CHINESE_SHARE * len(surveyed)


def _fed_tokens(config: Config, corpus: Mixture) -> float:
    """Estimates the tokens that an epoch feeds, with a shared system prompt left out."""
    config = deepcopy(config)
    samples = measure_samples(config, corpus)
    if config.step_shape is None:
        raise _NoReplayError("no reply of the corpus can be learnt")
    size = samples.size("train")
    keys = samples.keys("train", samples.order("train", np.arange(min(size, _SURVEYED)), 0))
    return size * samples.target_counts(keys, config.data.sample_layout).mean() * config.step_shape.fed_per_learnt


def _answered(prompts: list[str], config: Config, device: torch.device) -> Iterator[_Exchange]:
    """The model answers greedily, in its own template, under the run's system prompt."""
    start = open_model(Path(config.init.path or ""))
    try:
        responder = Responder.load(
            start,
            None,
            "cpu" if device.type == "cpu" else None,
            None,
            strategy="greedy",
            max_tokens=_ANSWER_TOKENS,
            think=False,
        )
    except UserError as error:
        raise _NoReplayError(f"the starting model cannot be run by itself. {str(error).removesuffix('.')}") from None
    requests = (Utterance("", Utterance(prompt, speaker=USER), responder.usual_speaker) for prompt in prompts)
    for prompt, candidates in zip(prompts, responder.candidates(requests), strict=True):
        answer = best(candidates)
        yield _Exchange(prompt, answer.text, answer.has_ended)


def _messages(exchanges: Iterator[_Exchange], speaker: str | None) -> Iterator[Message]:
    """In a group, the answers are those of whom the model speaks as."""
    for number, (prompt, answer, _) in enumerate(exchanges):
        yield Message(str(number), "prompt", None, USER, prompt)
        yield Message(str(number), "answer", "prompt", speaker or ASSISTANT, answer)
