"""Handles requests with more text than fits in the model's context. Chat templates drop whole turns instead."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from megaplato.data.sample import Sample
from megaplato.data.utterances import Utterance
from megaplato.inference.responder import Responder
from megaplato.text.tokenizers import Tokenizer

_CHARACTERS_A_TOKEN = 16  # several times what prose or code has


def shorten(request: Utterance, responder: Responder) -> None:
    """Drops the middle of any turn or knowledge that is far too long, so that it is never tokenized.

    The sample layout keeps only one end of such a text, and each end that is left here is longer than a whole prompt.
    """
    layouts = [each.spec.sample_layout for each in (responder.generator, responder.ranker) if each]
    most = _CHARACTERS_A_TOKEN * max(layout.max_context + layout.max_knowledge for layout in layouts)
    for turn in request.history():
        turn.text = _ends_of_text(turn.text, most)
    request.knowledge = _ends_of_sentences(request.knowledge, most)
    request.preamble = _ends_of_sentences(request.preamble, most)


def _ends_of_text(text: str, most: int) -> str:
    """Returns the first and the last `most` characters of a text."""
    return text if len(text) <= 2 * most else text[:most] + text[-most:]


def _ends_of_sentences(sentences: Sequence[str], most: int) -> tuple[str, ...]:
    """Returns the sentences that hold the first and the last `most` characters."""

    def count_to_fill(ordered: Iterable[str]) -> int:
        return 1 + sum(end < most for end in accumulate(map(len, ordered)))

    first, last = count_to_fill(sentences), count_to_fill(reversed(sentences))
    kept = [*sentences[:first], *sentences[max(first, len(sentences) - last) :]]
    return tuple(_ends_of_text(sentence, most) for sentence in kept)


def truncated_parts(request: Utterance, prompt: Sample, tokenizer: Tokenizer) -> list[str]:
    """Returns which of "message" (the last one) and "system" (the system prompt or persona) the `prompt` truncates.

    It compares decoded texts without white space, since the same words can have other token ids in another position.
    """

    def plain(ids: Sequence[int]) -> str:
        return "".join(tokenizer.decode(ids).split())

    read = plain(prompt.tokens[: prompt.prefix])
    parts = {"message": [request.before.text] if request.before else [], "system": request.knowledge}
    return [name for name, texts in parts.items() if any(plain(ids) not in read for ids in tokenizer.encode(texts))]
