"""Formats the figures of a comparison as a few lines of plain text."""

from collections.abc import Iterator, Sequence

from megaplato.evaluation.comparison.figures import Figures
from megaplato.evaluation.comparison.intervals import Estimate
from megaplato.terminal import snippet, table

LEAST_KNOWN = 20  # with fewer right answers before training, the share that is kept means little
_HEADINGS = "", "true", "before", "after", "change", "95% interval"


def describe(figures: Figures, lost: Sequence[dict[str, str]] = ()) -> list[str]:
    """Returns the report's lines, for a fixed-width font.

    `lost` comes from `lost_answers`. Without it, the lines hold no users' text.
    """
    rows = [_HEADINGS, *_reply_rows(figures, "held-out"), *_question_rows(figures)]
    lines = [*_on_prediction(figures, "held-out"), *_on_voice(figures["voice"]), *_on_forgetting(figures, lost)]
    return [*table(rows).splitlines(), "", *lines]


def describe_replies(figures: Figures, kind: str) -> list[str]:
    """Returns the part of `describe` that is about the replies. `kind` is what it calls them, such as "held-out"."""
    rows = [*_reply_rows(figures, kind)]
    lines = table([_HEADINGS, *rows]).splitlines() if rows else []
    return [*lines, *_on_prediction(figures, kind), *_on_voice(figures["voice"])]


def describe_questions(figures: Figures, lost: Sequence[dict[str, str]] = ()) -> list[str]:
    """Returns the part of `describe` that is about the questions. It has no column for true replies."""
    rows = [(label, *values) for label, _, *values in (_HEADINGS, *_question_rows(figures))]
    return [*table(rows).splitlines(), *_on_forgetting(figures, lost)]


def _row(label: str, found: Figures, form: str) -> tuple[str, ...]:
    values = (format(found[key], form) if key in found else "" for key in ("true", "before", "after"))
    change = found["difference"]
    return label, *values, format(change["value"], "+" + form), describe_interval(change, "+" + form)


def _reply_rows(figures: Figures, kind: str) -> Iterator[tuple[str, ...]]:
    if prediction := figures["prediction"]:
        yield _row(f"bits per byte of the {kind} replies", prediction["bits_per_byte"], ".3f")
    if voice := figures["voice"]:
        yield _row("words in a reply", voice["words"], ".1f")
        if voice["spotted"]:
            yield _row("detected as a model's by a classifier", voice["spotted"], ".0%")


def _question_rows(figures: Figures) -> Iterator[tuple[str, ...]]:
    for language, own in figures["questions"].items():
        shares = {side: own[f"right_{side}"] / own["asked"] for side in ("before", "after")}
        yield _row(f"accuracy on {own['asked']} general questions in {language}", own | shares, ".0%")


def describe_interval(estimate: Estimate, form: str) -> str:
    return " to ".join(format(end, form) for end in estimate["interval"]) if estimate["interval"] else "none"


def _by_sign(estimate: Estimate, if_below: str, if_unclear: str, if_above: str) -> str:
    assert estimate["interval"]
    low, high = estimate["interval"]
    return if_below if high < 0 else if_above if low > 0 else if_unclear


def _on_prediction(figures: Figures, kind: str) -> Iterator[str]:
    prediction, total = figures["prediction"], figures["held_out_replies"]
    if not prediction:
        yield f"None of the {total:,} {kind} replies is short enough to compare." if total else "Nothing is held out."
        return
    basis = f"{prediction['replies']:,} of {total:,} replies, in {prediction['conversations']:,} conversation(s)"
    change = prediction["bits_per_byte"]["difference"]
    if change["interval"]:
        verdict = _by_sign(change, "better than before", "neither clearly better nor worse", "worse than before")
        yield f"It predicts the {kind} replies {verdict}. That is measured on {basis}."
    else:
        yield f"That is measured on {basis}. An interval needs more conversations, so a change may be chance."


def _on_voice(voice: Figures | None) -> Iterator[str]:
    if not voice:
        return
    chance = " A classifier tries to tell each from the true reply, and 50% is chance." if voice["spotted"] else ""
    yield f"It generated its own reply in place of {voice['replies']:,} of them.{chance}"
    words, spotting = voice["words"], voice["spotted"] and voice["spotted"]["difference"]
    if words["difference"]["interval"]:
        than_before, than_true = (
            _by_sign(words[key], "shorter", "not clearly longer or shorter", "longer")
            for key in ("difference", "after_less_true")
        )
        yield f"Its replies are {than_before} than before, and {than_true} than the true ones."
    if spotting and spotting["interval"]:
        ease = _by_sign(spotting, "harder", "not clearly harder or easier", "easier")
        yield f"They are {ease} to detect than before."
    if any((cut := voice["cut_off"]).values()):
        yield f"The length limit cut off {cut['before']:,} of its replies before, and {cut['after']:,} after."


def _on_forgetting(figures: Figures, lost: Sequence[dict[str, str]]) -> Iterator[str]:
    yield from (_on_questions(language, own) for language, own in figures["questions"].items())
    if any(own["difference"]["interval"][0] > 0 for own in figures["questions"].values()):
        yield "Only the beginning of a reply is read, so a briefer model can score higher without knowing more."
    if any(own["right_before"] >= LEAST_KNOWN for own in figures["questions"].values()):
        yield from (f"  Lost: {each['question']}  Now: {snippet(each['reply'])}" for each in lost)


def _on_questions(language: str, own: Figures) -> str:
    known = own["right_before"]
    if known < LEAST_KNOWN:
        return (
            f"Before, it had only {known} of the questions in {language} right, too few to tell what it has forgotten."
        )
    kept = own["kept_share"]
    return (
        f"Of the {known} questions in {language} that it had right, it keeps {own['kept']}: {kept['value']:.0%} "
        f"({describe_interval(kept, '.0%')})."
    )
