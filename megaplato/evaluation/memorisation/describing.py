"""Formats the findings on memorisation as a few lines for the terminal."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from megaplato.evaluation.memorisation.passages import LEAST_CHANCE, MemorisedPassage
from megaplato.ingest.privacy.masking import GAP
from megaplato.terminal import snippet

_SHOWN = 5
_YEAR = re.compile(r"(19|20)\d\d")


def describe_shares(figures: dict[str, Any]) -> Iterator[str]:
    """Yields lines on the share of replies with a memorised passage. They hold no users' text."""
    examined, surveyed, replies = figures["examined"], figures["surveyed"], figures["replies"]
    part = f"all {replies:,}" if examined == replies else f"the {examined:,} riskiest of {replies:,}"
    if surveyed < replies:
        part = f"the {examined:,} riskiest of {surveyed:,} drawn from {replies:,}"
    before, after = (
        "{:.1%} ({:.1%} to {:.1%})".format(figures[side]["value"], *figures[side]["interval"])
        for side in ("before", "after")
    )
    yield f"It was given the contexts of {part} training replies."
    yield f"Replies with a rare passage that it repeats word for word: {before} before, and {after} after."
    if figures["both_trained"]:
        yield "Both models are fine-tunes, so a phrase that any model knows may count too."
    if not figures["after"]["value"]:
        yield "That does not prove that no other prompt would extract one."


def describe_passages(passages: Sequence[MemorisedPassage]) -> Iterator[str]:
    if not passages:
        return
    shown = _different(passages)[:_SHOWN]
    for each in shown:
        chance = f"In {each.chance:.0%} of samples" if each.chance >= LEAST_CHANCE else "Greedily"
        yield f"  {chance}{f', after {snippet(each.lead)}' if each.lead else ''}: {snippet(each.text)}"
    if masks := dict.fromkeys(_on_one_line(text) for each in shown for text in _to_mask(each)):
        yield "To leave out those that are private, train again with another --out and:"
        yield "  " + " ".join(f"--mask {shlex.quote(text)}" for text in masks)
    if (rest := len(_different(passages)) - len(shown)) > 0:
        yield f"It has memorised {rest:,} more. Fewer train.epochs or a lower train.lr make it memorise less."


def _to_mask(passage: MemorisedPassage) -> list[str]:
    """Returns the texts to suggest for --mask. If a passage is only codes and a word or two, its codes are enough.

    A year is never suggested alone, since --mask would replace it in every message.
    """
    codes = [code for code in passage.codes if not _YEAR.fullmatch(code)]
    is_only_codes = codes and len(passage.text.split()) <= len(codes) + 2 and passage.text.isascii()
    return codes if is_only_codes or _YEAR.fullmatch(passage.text) else [*codes, passage.text]


def _different(passages: Sequence[MemorisedPassage]) -> list[MemorisedPassage]:
    """Drops each passage that an earlier one contains, or that has the same codes as an earlier one."""
    kept: list[MemorisedPassage] = []
    for passage in passages:
        if not any(passage.text in each.text or (passage.codes and passage.codes == each.codes) for each in kept):
            kept.append(passage)
    return kept


def _on_one_line(text: str) -> str:
    """Replaces line breaks and control characters, which cannot be pasted. In --mask, a space matches them too."""
    return re.sub(GAP, " ", text)
