"""Tokenizers. Every corpus and model folder carries its own, in tokenizer/."""

import json
from pathlib import Path

from megaplato.errors import UserError
from megaplato.text.tokenizers.base import FOLDER, SETTINGS_FILE, BadFileError, Tokenizer, parsing
from megaplato.text.tokenizers.chat import TEMPLATE_FILE, ChatTokenizer
from megaplato.text.tokenizers.hugging_face import BertTokenizer, Gpt2Tokenizer
from megaplato.text.tokenizers.knover import KnoverTokenizer
from megaplato.text.tokenizers.lossless import LosslessTokenizer

_KINDS = {kind.kind: kind for kind in (LosslessTokenizer, KnoverTokenizer, BertTokenizer, Gpt2Tokenizer, ChatTokenizer)}


def load_tokenizer(owner: Path) -> Tokenizer:
    """Loads the tokenizer of a corpus, a model or a checkpoint."""
    folder = owner / FOLDER
    if not folder.is_dir():
        raise UserError(f"{owner} has no tokenizer. Name a corpus or a model folder.")
    files = {path.name: path.read_bytes() for path in folder.glob("[!.]*") if path.is_file()}
    try:
        return _kind_of(files)(files)
    except BadFileError as error:
        raise UserError(f"{folder}/{error}. Copy {owner} again, or make it anew.") from None


def has_chat_template(owner: Path) -> bool:
    """Returns whether a folder's tokenizer has a chat template, without loading it or checking it for damage."""
    return (owner / FOLDER / TEMPLATE_FILE).exists()


def _kind_of(files: dict[str, bytes]) -> type[Tokenizer]:
    with parsing(files, SETTINGS_FILE) as content:
        settings = json.loads(content)
        if not isinstance(settings, dict) or settings.get("kind") not in _KINDS:
            raise ValueError(f"its kind must be one of {', '.join(_KINDS)}")
    return _KINDS[settings["kind"]]
