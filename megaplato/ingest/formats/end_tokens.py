"""Removes the end tokens that people type into their data for other trainers. A model would learn to spell them out."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from megaplato.ingest.formats.contract import DialogueFile
from megaplato.text.message import Message

_TOKENS = (
    *("</s>", "<eos>", "<EOS>", "[EOS]", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>"),
    *("<|eot_id|>", "<|end|>", "<|end_of_turn|>", "<|eos|>", "<|EOT|>", "<|return|>", "<｜end▁of▁sentence｜>"),
)
_WORDS = (" END", "\nEND", "\n###")  # as OpenAI once advised
_ENDINGS = _TOKENS + _WORDS
_START = re.compile(r"\A(?:<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>)\s*")
_SURVEYED = 200  # records


def without_end_tokens(file: DialogueFile, records: Iterator[list[Message]]) -> Iterator[list[Message]]:
    """Gives each record's messages with no such token at their ends.

    A text may also speak of a token. So one is removed only if it directly follows a sentence, or if it is the file's
    habit: it ends a text in about a third of the first records.
    """
    opening = list(islice(records, _SURVEYED))
    counts = Counter(_ending(message.text.rstrip()) for messages in opening for message in messages)
    habits = {ending for ending, count in counts.items() if ending and count >= max(2, len(opening) // 3)}
    for messages in chain(opening, records):
        for message in messages:
            if (habits or message.text.endswith(_TOKENS)) and not message.extras.result_of:
                _remove(file, message, habits)
        yield messages


def _ending(text: str) -> str | None:
    return next(filter(text.endswith, _ENDINGS)) if text.endswith(_ENDINGS) else None


def _remove(file: DialogueFile, message: Message, habits: set[str]) -> None:
    text = _START.sub("", message.text) if habits else message.text
    is_stacked = False  # whether another token followed this one
    while ending := _ending(text.rstrip()):
        before = text.rstrip().removesuffix(ending)
        is_struck_out = ending == "</s>" and before.count("<s>") > before.count("</s>")  # in HTML
        ends_speech = ending in _TOKENS and (is_stacked or before.endswith((*".!?。！？", *_TOKENS)))
        if is_struck_out or not (ending in habits or ends_speech):
            break
        text = before.rstrip()
        is_stacked = True
    if text != message.text:
        file.notes.add_routine("text(s) have a typed end token, such as </s>, which is removed", message.source)
        message.text = text
