"""Removes from a model what an export must not hold: paths, file names, and a speaker's name that is PII.

Stored models may have all of these, so every export passes through here, whichever release trained the model.
"""

import json
import logging
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from megaplato.ingest.privacy.pii import is_pii_name
from megaplato.model.spec import ModelSpec, WrappedConfig
from megaplato.model.weights import StoredModel
from megaplato.terminal import snippet
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import CONFIG_FILE

log = logging.getLogger(__name__)

# transformers records where it loaded a tokenizer from under such keys as name_or_path, vocab_file and cache_dir.
_PATH_KEY = re.compile(r".*_(path|file|dir)")
# Release 232cdf5 renamed a private speaker to an unsalted hash, from which a phone number is recovered in a second.
_HASHED_SPEAKER = re.compile("person [0-9a-f]{6}")


def is_pii_speaker(name: str) -> bool:
    return bool(_HASHED_SPEAKER.fullmatch(name)) or is_pii_name(name)


def without_private_metadata(model: StoredModel) -> StoredModel:
    """Returns the model with its metadata cleaned. What its weights have memorised cannot be removed."""
    speaker = model.spec.sample_layout.speaker
    if speaker and is_pii_speaker(speaker):
        log.warning(
            "The name that %s speaks as is personal data, such as a phone number, so the export speaks as "
            '"assistant". To choose another of its speakers, give --speaker NAME.',
            model.name,
        )
        model = with_speaker(model, None)
    if system := model.spec.sample_layout.system:
        log.info("The export holds the model's system prompt: %s", snippet(system))
    return replace(
        model,
        spec=_without_config_paths(model.spec),
        history=tuple(map(_public_entry, model.history)),
        tokenizer=_without_paths(model.tokenizer),
        evaluator=model.evaluator and without_private_metadata(model.evaluator),
    )


def with_speaker(model: StoredModel, speaker: str | None) -> StoredModel:
    return replace(model, spec=replace(model.spec, sample_layout=replace(model.spec.sample_layout, speaker=speaker)))


def _public_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a history entry without what release 232cdf5 recorded: a run's files, and a source's absolute path."""
    public = {key: value for key, value in entry.items() if key != "files"}
    if PurePath(entry.get("source") or "").is_absolute():
        public["source"] = None
    return public


def _without_config_paths(spec: ModelSpec) -> ModelSpec:
    """Returns the spec without the paths that some trainers record in config.json, which a wrapped model keeps."""
    if spec.wrapped is None:
        return spec
    config = json.loads(spec.wrapped.config)
    public = {key: value for key, value in config.items() if not (isinstance(value, str) and _PATH_KEY.fullmatch(key))}
    return replace(spec, wrapped=replace(spec.wrapped, config=WrappedConfig.of(public).config))


def _without_paths(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer without paths. If it has none it is unchanged, so its fingerprint matches its corpus's."""
    settings = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}"))
    public = {key: value for key, value in settings.items() if not (value and _PATH_KEY.fullmatch(key))}
    if public == settings:
        return tokenizer
    return type(tokenizer)(tokenizer.files | {CONFIG_FILE: json.dumps(public, indent=2).encode()})
