"""Loads a model's tokenizer through transformers, so that a text gets the same token ids in both.

transformers is given a folder with only the tokenizer's files, so it neither contacts the hub nor finds any code.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from megaplato.errors import UserError
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers.chat import CONFIG_FILE, SPECIALS_FILE
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

OLD_ADDED_FILE = "added_tokens.json"
# These keys name the model's own code, or hold templates, which chat_template.py reads.
_UNREAD_KEYS = "auto_map", "chat_template"


class LoadedTokenizer(NamedTuple):
    description: bytes  # the JSON of a `tokenizers.Tokenizer`
    named: dict[str, str]  # special tokens by role: bos_token and the like
    settings: dict[str, Any]  # the content of tokenizer_config.json


@contextmanager
def reading_tokenizer(source: ModelFiles, config: JsonConfig, *vocabulary: str) -> Iterator[LoadedTokenizer]:
    """Yields the model's tokenizer, and turns any failure in the block into a UserError that names its files.

    `vocabulary` names the files to use if there is no tokenizer.json.
    """
    first = source.path(DESCRIPTION_FILE, vocabulary[0])
    paths = [first] if first.name == DESCRIPTION_FILE else [*map(source.path, vocabulary)]
    found = source.find(CONFIG_FILE), *map(source.find_if_known, (SPECIALS_FILE, OLD_ADDED_FILE))
    settings = [JsonConfig(path) for path in found if path]
    try:
        yield _load(source.name, config, paths, {each.path.name: dict(each.items()) for each in settings})
    except UserError:
        raise
    except Exception as error:  # neither library raises anything narrower
        names = ", ".join(path.name for path in [*paths, *(each.path for each in settings)])
        raise UserError(
            f"No tokenizer can be read from {names} in {first.parent} ({' '.join(str(error).split())}). Correct the "
            "file, or download the model again."
        ) from None


def _load(name: str, config: JsonConfig, paths: list[Path], settings: dict[str, dict[str, Any]]) -> LoadedTokenizer:
    from transformers import AutoConfig, AutoTokenizer  # a slow import

    # transformers corrects the tokenizer's class by the model's type, and for a few models by their name.
    known = AutoConfig.for_model(config.required("model_type"), name_or_path=name)
    known.tokenizer_class = config.get("tokenizer_class")
    with TemporaryDirectory() as folder:
        for path in paths:
            Path(folder, path.name).write_bytes(path.read_bytes())
        for file, values in settings.items():
            Path(folder, file).write_text(json.dumps({key: values[key] for key in values if key not in _UNREAD_KEYS}))
        loaded = AutoTokenizer.from_pretrained(folder, config=known, trust_remote_code=False, local_files_only=True)

    loaded.backend_tokenizer.encode("\u2bd1")  # fails if the unknown token is missing
    description = json.loads(loaded.backend_tokenizer.to_str())
    # A token that only the settings declare is left out if it has no embedding, as the model cannot use it.
    own = json.loads(paths[0].read_bytes()).get("added_tokens", []) if paths[0].name == DESCRIPTION_FILE else []
    limit = max([config.optional_size("vocab_size") or len(loaded), *(token["id"] + 1 for token in own)])
    description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < limit]
    ids = loaded.get_vocab()
    if max(ids.values()) >= len(ids):
        raise ValueError("its ids have gaps")
    named = {key: token for key, token in loaded.special_tokens_map.items() if ids.get(token, limit) < limit}
    return LoadedTokenizer(json.dumps(description, ensure_ascii=False).encode(), named, settings.get(CONFIG_FILE, {}))
