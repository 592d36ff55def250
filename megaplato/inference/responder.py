"""Writes candidate replies and ranks them."""

import logging
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.cache import CachedLogits
from megaplato.inference.loading import Loaded, load
from megaplato.inference.options import Decoding
from megaplato.inference.repetition import PENALTY, repeats, trigrams_of
from megaplato.inference.scoring import coherences
from megaplato.inference.search import Hypothesis, Prompt, Search
from megaplato.seeds import derive_seed
from megaplato.storage.locate import open_evaluator, open_model

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_CACHE_VALUES = 2**27
_REMEMBERED_TURNS = 64  # for the repetition penalty and the seed


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float  # what ranks it: `coherence` if there is a ranker, else `decode_score`; less any penalty
    decode_score: float
    coherence: float | None
    z: int | None


def best(candidates: list[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.score)


def load_ranker(path: Path, device: str | None, dtype: str | None) -> Loaded:
    stored = open_evaluator(path) or open_model(path)
    if not stored.spec.objective.has_false_pairs:
        raise UserError(f"{path} cannot rank: it is a {stored.spec.objective.name} model, with no evaluator beside it.")
    return load(stored, device, dtype)


@dataclass(frozen=True)
class Responder:
    generator: Loaded
    ranker: Loaded | None
    decoding: Decoding

    @classmethod
    def open(cls, path: Path, ranker: Path | None, device: str | None, dtype: str | None, **options: Any) -> Self:
        """The ranker is by default the model's own: its evaluator, or PLATO's selection head."""
        stored = open_model(path)
        objective = stored.spec.objective
        if objective.name == "coherence":
            raise UserError(f"{path} is an evaluator, and writes no replies. Give it to a generator as --ranker.")
        decoding = Decoding.of(objective.name, **options)
        judged_by = ranker or (path if open_evaluator(path) else None)
        judge, generator = load_ranker(judged_by, device, dtype) if judged_by else None, load(stored, device, dtype)
        if objective.name == "latent" and not judge:
            log.warning(
                "This latent model has no evaluator, so its replies are ranked by likelihood. That is not comparable "
                "between values of z, and favours bland replies. Train stage 2.2, or give any evaluator as --ranker."
            )
        return cls(generator, judge or (generator if objective.name == "plato" else None), decoding)

    def candidates(self, requests: Iterable[Utterance]) -> Iterator[list[Candidate]]:
        """Each request's, in the order of z and then as they were found. A request's own text is never read."""
        spec, width = self.generator.spec, self.decoding.width
        batch: list[tuple[Utterance, list[Prompt]]] = []
        rows = cached = 0
        for request in requests:
            batch.append((request := replace(request, text=""), prompts := self._prompts(request)))
            rows += len(prompts) * width
            cached += len(prompts) * (prompts[0].sample.prefix + width * self.decoding.max_tokens)
            if rows >= _ROWS_AT_ONCE or cached * 2 * spec.layers * spec.hidden >= _CACHE_VALUES:
                yield from self._answer(batch)
                batch, rows, cached = [], 0, 0
        if batch:
            yield from self._answer(batch)

    def _prompts(self, request: Utterance) -> list[Prompt]:
        spec = self.generator.spec
        sample = request.fitted(spec.sample_layout, self.generator.tokenizer)
        seed = secrets.randbits(63) if self.decoding.seed is None else self.decoding.seed
        seed = derive_seed(seed, *_recent(request))
        if not spec.objective.has_latent:
            return [Prompt(sample, None, seed)]
        return [Prompt(sample, z, derive_seed(seed, z)) for z in range(spec.objective.latents)]

    def _answer(self, batch: list[tuple[Utterance, list[Prompt]]]) -> Iterator[list[Candidate]]:
        (model, tokenizer), prompts = self.generator, [prompt for _, own in batch for prompt in own]
        with torch.inference_mode():
            search = Search(prompts, self.decoding, model.spec.sample_layout, tokenizer)
            found = iter(search.run(CachedLogits(model, prompts, tokenizer.mask)))
        for request, own in batch:
            groups = list(islice(found, len(own)))
            if model.spec.objective.name == "plato" and self.decoding.strategy == "beam":  # one winner for each z
                groups = [[max(beams, key=lambda each: (each.has_ended, each.score))] for beams in groups]
            yield self._ranked(request, [(prompts[each.prompt].z, each) for group in groups for each in group])

    def _ranked(self, request: Utterance, found: list[tuple[int | None, Hypothesis]]) -> list[Candidate]:
        texts = {each.pieces: self.generator.tokenizer.decode(each.pieces) for _, each in found}
        judged, said = self._coherences(request, texts), trigrams_of(_recent(request))
        candidates = []
        for z, each in found:
            text, coherence = texts[each.pieces], judged.get(each.pieces)
            is_penalised = self.decoding.repetition_penalty and (not each.has_ended or repeats(text, each.pieces, said))
            score = (each.score if coherence is None else coherence) - PENALTY * is_penalised
            candidates.append(Candidate(text, score, each.score, coherence, z))
        return candidates

    def _coherences(self, request: Utterance, texts: dict[tuple[int, ...], str]) -> dict[tuple[int, ...], float]:
        if self.ranker is None:
            return {}
        model, tokenizer = self.ranker
        is_shared = tokenizer.files == self.generator.tokenizer.files
        replies = map(list, texts) if is_shared else tokenizer.encode(list(texts.values()))
        samples = [request.fitted(model.spec.sample_layout, tokenizer, pieces) for pieces in replies]
        return dict(zip(texts, coherences(model, tokenizer.mask, samples), strict=True))


def _recent(request: Utterance) -> list[str]:
    return [earlier.text for earlier in islice(request.history(), _REMEMBERED_TURNS)]
