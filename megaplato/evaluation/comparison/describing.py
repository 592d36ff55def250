"""Puts the figures of a comparison into a few lines of plain text."""

from collections.abc import Iterator, Sequence

from megaplato.evaluation.comparison.figures import Figures
from megaplato.evaluation.comparison.intervals import Estimate
from megaplato.terminal import excerpt, table

_LEAST_KNOWN = 20  # questions that a model must have had right, for the share that it keeps to mean anything


def describe(figures: Figures, lost: Sequence[dict[str, str]] = ()) -> list[str]:
    """`lost` is from `lost_answers`. Without it, the lines hold nobody's words. They are for a fixed-width font."""
    rows = [("", "true", "before", "after", "change", "95% interval"), *_rows(figures)]
    lines = [*table(rows).splitlines(), "", *_on_prediction(figures), *_on_voice(figures["voice"])]
    lines += [_on_questions(language, own) for language, own in figures["questions"].items()]
    if any(own["right_before"] >= _LEAST_KNOWN for own in figures["questions"].values()):
        lines += [f"  Lost: {each['question']}  Now: {excerpt(each['reply'])}" for each in lost]
    return lines


def _rows(figures: Figures) -> Iterator[tuple[str, ...]]:
    def row(label: str, found: Figures, form: str) -> tuple[str, ...]:
        values = (format(found[key], form) if key in found else "" for key in ("true", "before", "after"))
        change = found["difference"]
        return label, *values, format(change["value"], "+" + form), _span(change, "+" + form)

    if prediction := figures["prediction"]:
        yield row("bits per byte of the held-out replies", prediction["bits_per_byte"], ".3f")
    if voice := figures["voice"]:
        yield row("words in a reply", voice["words"], ".1f")
        if voice["wording"]:
            yield row("wording shared with the true replies", voice["wording"], ".0%")
    for language, own in figures["questions"].items():
        shares = {side: own[f"right_{side}"] / own["asked"] for side in ("before", "after")}
        yield row(f"right of {own['asked']} general questions in {language}", own | shares, ".0%")


def _span(estimate: Estimate, form: str) -> str:
    return " to ".join(format(end, form) for end in estimate["interval"]) if estimate["interval"] else "none"


def _by_sign(estimate: Estimate, if_below: str, if_unclear: str, if_above: str) -> str:
    assert estimate["interval"]
    low, high = estimate["interval"]
    return if_below if high < 0 else if_above if low > 0 else if_unclear


def _on_prediction(figures: Figures) -> Iterator[str]:
    prediction, total = figures["prediction"], figures["held_out_replies"]
    if not prediction:
        yield f"None of the {total:,} held-out replies is short enough to compare." if total else "Nothing is held out."
        return
    basis = f"{prediction['replies']:,} of {total:,} replies, in {prediction['conversations']:,} conversation(s)"
    change = prediction["bits_per_byte"]["difference"]
    if change["interval"]:
        verdict = _by_sign(change, "better than before", "neither clearly better nor worse", "worse than before")
        yield f"It predicts the held-out replies {verdict}, by {basis}."
    else:
        yield f"That is from {basis}. Too few hold most of the text for an interval, so a change may be chance."


def _on_voice(voice: Figures | None) -> Iterator[str]:
    if not voice:
        return
    findings = []
    if (gap := voice["words"]["after_less_true"])["interval"]:
        findings.append(_by_sign(gap, "shorter than", "not clearly longer or shorter than", "longer than"))
        findings[-1] = f"they are now {findings[-1]} the true ones"
    if voice["wording"] and (change := voice["wording"]["difference"])["interval"]:
        likeness = _by_sign(change, "less", "not clearly more or less", "more")
        findings.append(f"worded {likeness} like them than before")
    yield f"It wrote {voice['replies']:,} replies of its own{': ' if findings else ''}{', and '.join(findings)}."
    if any((cut := voice["cut_off"]).values()):
        yield f"Of those, {cut['before']:,} before and {cut['after']:,} after were cut off, and would have been longer."


def _on_questions(language: str, own: Figures) -> str:
    known = own["right_before"]
    if known < _LEAST_KNOWN:
        return (
            f"Before, it had only {known} of the questions in {language} right, too few to tell what it has forgotten."
        )
    kept = own["kept_share"]
    return (
        f"Of the {known} questions in {language} that it had right, it keeps {own['kept']}: {kept['value']:.0%} "
        f"({_span(kept, '.0%')})."
    )
