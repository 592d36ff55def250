"""Resolves Knover's run options, which say how a dialogue becomes token ids.

They are part of a model, but neither its config nor its checkpoint records them: Knover takes them on its command line,
from a .conf file. So each released model has a preset here, and the user can change any option. Values are strings,
as on that command line.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from megaplato.config import ModelConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers.knover import KnoverTokenizer

log = logging.getLogger(__name__)

# Every option, with Knover's own default.
_DEFAULTS = {
    "max_src_len": "128",
    "max_tgt_len": "128",
    "max_knowledge_len": "0",
    "max_seq_len": "",  # accepted but unused: the position embedding sets the limit
    "use_role": "false",
    "position_style": "continuous",
    "truncate_first_turn": "false",
    "knowledge_position": "post_src",
    "knowledge_style": "original",
    "knowledge_truncate": "right",
    "do_lower_case": "false",
    "specials_path": "",
}
# What each released model changes. The .conf files are in Knover's projects/ folder.
PRESETS: dict[str, dict[str, str]] = {
    # PLATO-2/pretrain/24L_infer.conf
    "plato2": {},
    # PLATO-2/pretrain/32L_infer.conf
    "plato2-32l": {"do_lower_case": "true"},
    # PLATO-XL/infer.conf. It leaves max_src_len at 128, but the model was trained on contexts of 896 tokens. Positions
    # are relative, so a context that fits in 128 gets the same ids under either limit.
    "plato-xl": {"use_role": "true", "position_style": "relative", "max_src_len": "896"},
}
# PLATO-2/32L.json. All six must match: DSTC9's models have the same layers, more ids, and are cased.
_SIZES_OF_32L = {
    "num_hidden_layers": 32,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "max_position_embeddings": 256,
    "type_vocab_size": 2,
    "vocab_size": 8001,
}


class RunOptions:
    """Holds the options of `preset`, overridden by `given`. Each value is checked when it is used."""

    def __init__(self, given: Mapping[str, str], preset: str) -> None:
        if preset not in PRESETS:
            raise UserError(f"There is no preset {preset}. The presets are: {', '.join(PRESETS)}.")
        if unknown := given.keys() - _DEFAULTS.keys():
            raise UserError(f"{min(unknown)} is no option of a model. The options are: {', '.join(_DEFAULTS)}.")
        self._values = {**_DEFAULTS, **PRESETS[preset], **given}

    def __str__(self) -> str:
        changed = [f"{name}={value}" for name, value in self._values.items() if value != _DEFAULTS[name]]
        return f"Knover's defaults, except {', '.join(changed)}" if changed else "Knover's defaults"

    def _one_of(self, name: str, *choices: str) -> str:
        if (value := self._values[name].lower()) not in choices:
            raise UserError(f"The option {name} is {value}, and must be one of: {', '.join(choices)}.")
        return value

    def _number(self, name: str, minimum: int) -> int:
        if not (self._values[name].isdecimal() and int(self._values[name]) >= minimum):
            raise UserError(f"The option {name} is {self._values[name]}, and must be a number of at least {minimum}.")
        return int(self._values[name])

    def flag(self, name: str) -> bool:
        return self._one_of(name, "true", "false") == "true"

    def sample_layout(self, size: ModelConfig) -> SampleLayout:
        """Returns the sample layout, checked against the sizes of the model's position and type embeddings."""
        is_before = self._one_of("knowledge_position", "post_src", "pre_src") == "pre_src"
        layout = SampleLayout(
            max_context=self._number("max_src_len", 3),
            max_response=self._number("max_tgt_len", 2),
            max_knowledge=self._number("max_knowledge_len", 0),
            position_style=self._one_of("position_style", "continuous", "relative"),
            truncate_first_turn=self.flag("truncate_first_turn"),
            knowledge_position="before_context" if is_before else "after_context",
            knowledge_order=self._one_of("knowledge_style", "original", "reversed"),
            knowledge_truncate=self._one_of("knowledge_truncate", "right", "left"),
        )
        if size.positions and layout.longest > size.positions:
            raise UserError(
                f"max_src_len + max_tgt_len + max_knowledge_len is {layout.longest}, and the model has only "
                f"{size.positions} positions. Give the limits that it was trained with, as --option max_src_len=N."
            )
        if layout.max_knowledge and size.types == 2:
            raise UserError("max_knowledge_len needs a third token type, and this model has two.")
        return layout

    def tokenizer(self, spm: Path, vocab: Path) -> KnoverTokenizer:
        specials = self._specials()
        try:
            tokenizer = KnoverTokenizer.from_files(spm, vocab, self.flag("do_lower_case"), specials)
            tokenizer.encode(["a"])  # SentencePiece loads an empty file, and fails only when it is used
        except (KeyError, ValueError, RuntimeError) as error:
            raise UserError(f"{spm} and {vocab} are not Knover's spm.model and vocab.txt ({error!r}).") from None
        return tokenizer

    def _specials(self) -> list[str]:
        """Returns the strings that are single tokens: the first column of the file at `specials_path`."""
        if not self._values["specials_path"]:
            return []
        path = Path(self._values["specials_path"])
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise UserError(f"The specials file {path} is not UTF-8 text. Save it as UTF-8, a token a line.") from None
        except OSError as error:
            raise UserError(f"The option specials_path is {path}, which cannot be read: {error.strerror}.") from None
        return [line.partition("\t")[0].strip() for line in lines if line.strip()]


def choose_options(config: JsonConfig, has_roles: bool, preset: str | None, given: Mapping[str, str]) -> RunOptions:
    """Returns the options to import a model with, and logs which they are and why.

    `preset` and `given` are the user's, and take precedence. With no preset, the model gets that of the released model
    which it resembles. `has_roles` says whether the checkpoint has a role embedding.
    """
    is_32l = all(config.size(key) == value for key, value in _SIZES_OF_32L.items())
    if preset:
        reason = "as asked"
    elif has_roles:
        preset = "plato-xl"
        reason = "because the checkpoint has roles"
    elif is_32l:
        preset = "plato2-32l"
        reason = "because the config has the sizes of the released 32L"
    else:
        preset = "plato2"
        reason = "because the checkpoint has no roles and is not the released 32L"
    options = RunOptions(given, preset)
    log.info("Using the preset %s, %s. The run options are %s.", preset, reason, options)
    if is_32l and preset == "plato2" and "do_lower_case" not in given:
        log.warning("The released 32L has these sizes, and reads lower case. If this is it, use --preset plato2-32l.")
    return options
