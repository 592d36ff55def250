"""Tokenizers. Every corpus and model folder carries its own, in tokenizer/."""

import json
from pathlib import Path

from megaplato.errors import UserError
from megaplato.text.tokenizers.base import SETTINGS_FILE, Tokenizer
from megaplato.text.tokenizers.hugging_face import BertTokenizer, Gpt2Tokenizer
from megaplato.text.tokenizers.knover import KnoverTokenizer
from megaplato.text.tokenizers.lossless import LosslessTokenizer

_KINDS = {kind.kind: kind for kind in (LosslessTokenizer, KnoverTokenizer, BertTokenizer, Gpt2Tokenizer)}


def load_tokenizer(owner: Path) -> Tokenizer:
    """The tokenizer of a corpus or model folder."""
    folder = owner / "tokenizer"
    if not folder.is_dir():
        raise UserError(f"{owner} has no tokenizer. Name a corpus or a model folder.")
    try:
        files = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
        return _KINDS[json.loads(files[SETTINGS_FILE])["kind"]](files)
    except (KeyError, ValueError, RuntimeError) as error:
        raise UserError(f"The tokenizer in {folder} is damaged ({type(error).__name__}: {error}).") from None
