"""Loads a SentencePiece model, and refuses one that was cut short.

A model is a protocol buffer that holds the pieces, then the trainer's settings, then the normaliser's. The library
accepts one that ends after any of those, or that is empty, and then cuts text wrongly or fails later.
"""

from sentencepiece import SentencePieceProcessor

SPM_FILE = "spm.model"
_NORMALISER_TAG = 0x1A  # field 3, whose value is preceded by its length


def load_sentencepiece(model: bytes) -> SentencePieceProcessor:
    """Raises ValueError or RuntimeError for a damaged model."""
    if not _has_normaliser(model):
        raise ValueError("it is not a whole SentencePiece model")
    return SentencePieceProcessor(model_proto=model)


def _has_normaliser(model: bytes) -> bool:
    """Returns whether the model reaches the normaliser's field.

    It steps from field to field. Each is a tag of one byte, a length, and that many bytes.
    """
    position = 0
    while position < len(model):
        if model[position] == _NORMALISER_TAG:
            return True
        length, start = _varint(model, position + 1)
        position = start + length
    return False


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the varint at `start`, and where it ends.

    Each byte gives seven bits, and its top bit says that more follow.
    """
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, start + index + 1
    return 0, len(data)
