"""The keys and columns by which a file says that a message is masked out of the loss, or was never sent.

Names here are spelt as `plain` spells them.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.values import flag_of, plain

# False or 0 makes a turn context only, as in OpenAI's, ms-swift's and Axolotl's layouts.
LOSS_FLAGS = ("loss", "train", "training", "trainable", "weight", "lossweight", "lossscale", "lossmask")
_ON_TURNS = frozenset((*LOSS_FLAGS, "ktotag"))

_PUBLIC = frozenset(("public", "ispublic", "jsdpublic"))  # Zendesk and Jira
_PRIVATE = frozenset(("private", "isprivate", "internal", "isinternal", "privatenote", "internalnote", "isnote"))
_KINDS = frozenset(("type", "kind", "parttype", "messagetype", "commenttype"))  # Intercom and Help Scout
_NOTES = frozenset(("note", "internal", "internalnote", "privatenote", "internalcomment", "privatecomment"))
_OF_NOTES = _PUBLIC | _PRIVATE | _KINDS | {"visibility"}

ANY = _ON_TURNS | _OF_NOTES | {"masked", "target", "traindetail"}


def is_context_only(turn: dict[str, Any]) -> bool:
    """Returns whether a turn, whose keys are plain, is masked out of the loss. Masking any part masks all of it."""
    if any(flag_of(turn[key]) is False for key in turn.keys() & _ON_TURNS):
        return True
    if turn.get("masked") is True or turn.get("target") is False:  # torchtune's, and the native format's
        return True
    spans = turn.get("traindetail")  # Axolotl's
    return isinstance(spans, list) and any(isinstance(span, dict) and span.get("train") is False for span in spans)


@lru_cache(1024)
def note_keys(names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the names that may mark a help desk's private note."""
    return tuple(name for name in names if plain(name) in _OF_NOTES)


def leaves_out_note(file: DialogueFile, record: Record, fields: dict[str, Any], keys: Collection[str]) -> bool:
    """Returns whether one of the keys marks a private note, which the customer never saw, and counts it if so."""
    for key in keys:
        if _says_private(plain(key), fields.get(key)) and not file.is_target_column(key):
            file.notes.add_routine(f"private note(s) are left out, as the field {key} marks them", record.source)
            return True
    return False


def _says_private(key: str, value: Any) -> bool:
    word = plain(value) if isinstance(value, str) else None
    if key in _KINDS:  # where `private` may mean a chat of two
        return word in _NOTES
    return word in _NOTES or word == "private" or flag_of(value) is (key not in _PUBLIC and key != "visibility")
