"""Writes the questions and answers of `finetune`'s report, as lines of text.

If only figures are given, the lines hold no text from the data and no path, so a model card can include them.
"""

from collections.abc import Iterator
from typing import Any

from megaplato.evaluation.comparison.describing import describe_questions, describe_replies
from megaplato.evaluation.comparison.intervals import share
from megaplato.evaluation.comparison.preferences import describe_preferences
from megaplato.evaluation.memorisation.describing import describe_passages, describe_shares
from megaplato.training.finetuning.examples import describe_example
from megaplato.training.finetuning.measuring import ReportMeasurements

_KINDS = {"test": "held-out", "valid": "validation", None: "training"}  # what each split's replies are called

MUCH_OVERLAP = 0.1


def answers(measured: ReportMeasurements, facts: dict[str, Any], overlap: float) -> Iterator[str]:
    """Yields the report's lines.

    `facts` is the run's entry in the model's history. `overlap` is the share of the measured replies that are in the
    training data too.
    """
    figures = measured.figures
    kind = _KINDS[figures["split"]]
    if "preferences" in figures:
        yield "Does it prefer what people preferred?"
        if figures["preferences"]:
            yield from _indented(*describe_preferences(figures["preferences"], kind))
        else:
            yield f"  No {kind} pair could be measured. Give --test FILE with rated replies, and another --out."
            if (accuracy := facts.get("after", {}).get("accuracy")) is not None:
                yield f"  On the validation split, which chose the step, its accuracy is {accuracy:.0%}."
        yield ""
    if figures["split"]:
        yield f"Does it predict and sound like the {kind} replies?"
        yield from _indented(*describe_replies(figures, kind), *_on_calls(figures["calls"], kind))
        if figures["split"] == "valid" and facts.get("chose_step"):
            yield "  Those replies were also used to choose this checkpoint, so expect it to do worse on new ones."
        if overlap >= MUCH_OVERLAP:
            yield f"  But {overlap:.0%} of the {kind} replies are in the training data too, which flatters the model."
    else:
        yield "Does it predict and sound like new replies?"
        yield "  Nothing could be held out, so there is no telling."
    if measured.examples:
        yield f"  Greedy replies, in place of {kind} ones:"
    for number, example in enumerate(measured.examples):
        yield from [""] * bool(number)
        yield from _indented(*describe_example(*example))

    yield from ("", "What has it forgotten?")
    if figures["questions"]:
        yield from _indented(*describe_questions(figures, measured.lost))
    else:
        yield (
            "  That is not measured, since the starting model is too small for general questions, or is not a chat "
            "model."
        )

    yield from ("", "What has it memorised?")
    if figures["recitation"]:
        yield from _indented(*describe_shares(figures["recitation"]), *describe_passages(measured.passages))
    else:
        yield "  That is not measured for a latent model, or where even the shortest reply would take too long."


def _indented(*lines: str) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _on_calls(calls: dict[str, int] | None, kind: str) -> Iterator[str]:
    if calls and (checked := calls["checked"]):
        tools, arguments = (
            "{} ({:.0%} to {:.0%})".format(calls[key], *share(calls[key], checked)["interval"] or ())
            for key in ("right_tools", "right_arguments")
        )
        yield f"Of {checked} {kind} call(s), it has the right tool in {tools}, and the arguments too in {arguments}."
