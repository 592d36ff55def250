"""Formats a sample in a chat template as text, with a margin that marks which lines are in the loss."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix

from megaplato.text.tokenizers.chat import ChatTokenizer

_EDGE_TOKENS = 60  # shown at each end of a long turn
_EDGE_TURNS = 2, 6  # shown at the start and at the end of a long context
_LEAST_FOLDED = 40  # tokens. Fewer are not worth a fold


def transcript(
    prompt: Sequence[int], reply: Sequence[int], above: Sequence[int], tokenizer: ChatTokenizer, *, is_whole: bool
) -> str:
    """Returns the formatted sample.

    Unless `is_whole`, it folds a long context, and any prefix that is shared with the previous sample, `above`.
    """
    context = [*_lines(prompt, tokenizer)] if is_whole else [*_folded(prompt, above, tokenizer)]
    lines = [f"{'' if at else 'context':7} | {line}" for at, line in enumerate(context)]
    return "\n".join(lines + [f"in loss > {line}" for line in _lines(reply, tokenizer)])


def _lines(ids: Sequence[int], tokenizer: ChatTokenizer) -> Iterator[str]:
    """Yields the decoded lines. Real newlines are marked, since a fold or a reply may begin in the middle of a line."""
    *ended, last = tokenizer.decode_reply(ids).split("\n")
    yield from (f"{line}↵" for line in ended)
    if last:
        yield last


def _folded(prompt: Sequence[int], above: Sequence[int], tokenizer: ChatTokenizer) -> Iterator[str]:
    starts = _turn_starts(prompt, tokenizer)
    shared = len(commonprefix([[*prompt], [*above]]))  # noqa: RUF071
    # The message that is answered and the reply's own header are always shown.
    if (start := max(at for at in starts[:-2] or [0] if at <= shared)) >= _LEAST_FOLDED:
        yield f"[{start:,} tokens, as above]"
        starts = starts[starts.index(start) :]
    turns = [prompt[start:stop] for start, stop in pairwise([*starts, len(prompt)])]
    first, last = _EDGE_TURNS
    hidden = sum(map(len, turns[first:-last]))
    for at, turn in enumerate(turns):
        if hidden >= _LEAST_FOLDED and first <= at < len(turns) - last:
            if at == first:
                yield f"[{hidden:,} more tokens, in {len(turns) - first - last:,} turn(s)]"
        elif (middle := len(turn) - 2 * _EDGE_TOKENS) >= _LEAST_FOLDED:
            yield from _lines(turn[:_EDGE_TOKENS], tokenizer)
            yield f"[{middle:,} more tokens]"
            yield from _lines(turn[-_EDGE_TOKENS:], tokenizer)
        else:
            yield from _lines(turn, tokenizer)


def _turn_starts(prompt: Sequence[int], tokenizer: ChatTokenizer) -> list[int]:
    """Returns the index at which each turn starts: 0, and after each end token and any newline that follows it."""
    ends = (at + 1 for at, id_ in enumerate(prompt) if id_ in tokenizer.ends)
    starts = (at + tokenizer.decode_reply(prompt[at : at + 1]).isspace() for at in ends)
    return [0, *(at for at in starts if at < len(prompt))]
