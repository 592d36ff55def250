"""Requests that hold more text than the model reads. A chat template cuts no text, and needs none of this."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from megaplato.data.sample import Sample
from megaplato.data.utterances import Utterance
from megaplato.inference.responder import Responder
from megaplato.text.tokenizers import Tokenizer

_CHARACTERS_A_TOKEN = 16  # several times what prose or code has


def shorten(request: Utterance, responder: Responder) -> None:
    """Drops the middle of each turn, and of the knowledge, if it is far too long, so that it is never tokenized.

    A model reads one end of such a text, and each end keeps more than its whole prompt can hold.
    """
    layouts = [each.spec.sample_layout for each in (responder.generator, responder.ranker) if each]
    most = _CHARACTERS_A_TOKEN * max(layout.max_context + layout.max_knowledge for layout in layouts)
    for turn in request.history():
        turn.text = _ends_of_text(turn.text, most)
    request.knowledge = _ends_of_sentences(request.knowledge, most)
    request.preamble = _ends_of_sentences(request.preamble, most)


def _ends_of_text(text: str, most: int) -> str:
    """Its first and last `most` characters."""
    return text if len(text) <= 2 * most else text[:most] + text[-most:]


def _ends_of_sentences(sentences: Sequence[str], most: int) -> tuple[str, ...]:
    """The sentences that hold the first and last `most` characters."""

    def count_to_fill(ordered: Iterable[str]) -> int:
        return 1 + sum(end < most for end in accumulate(map(len, ordered)))

    first, last = count_to_fill(sentences), count_to_fill(reversed(sentences))
    kept = [*sentences[:first], *sentences[max(first, len(sentences) - last) :]]
    return tuple(_ends_of_text(sentence, most) for sentence in kept)


def truncated_parts(request: Utterance, prompt: Sample, tokenizer: Tokenizer) -> list[str]:
    """Which of the last "message" and the "system" prompt or persona are not whole in the `prompt`.

    Texts are compared, without white space, since the same words can have other ids in another place.
    """

    def plain(ids: Sequence[int]) -> str:
        return "".join(tokenizer.decode(ids).split())

    read = plain(prompt.tokens[: prompt.prefix])
    parts = {"message": [request.before.text] if request.before else [], "system": request.knowledge}
    return [name for name, texts in parts.items() if any(plain(ids) not in read for ids in tokenizer.encode(texts))]
