"""Knover's run options. They are part of a model, but neither its config nor its checkpoint records them."""

from collections.abc import Mapping
from pathlib import Path

from megaplato.config import ModelConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.text.tokenizers.knover import KnoverTokenizer

_DEFAULTS = {
    "max_src_len": "128",
    "max_tgt_len": "128",
    "max_knowledge_len": "0",
    "max_seq_len": "",  # accepted, but the position table is the limit
    "use_role": "false",
    "position_style": "continuous",
    "truncate_first_turn": "false",
    "knowledge_position": "post_src",
    "knowledge_style": "original",
    "knowledge_truncate": "right",
    "do_lower_case": "false",
    "specials_path": "",
}
PRESETS = {"plato2": {}, "plato-xl": {"use_role": "true", "position_style": "relative", "max_src_len": "896"}}


class RunOptions:
    def __init__(self, given: Mapping[str, str], preset: str) -> None:
        if preset not in PRESETS:
            raise UserError(f"There is no preset {preset}. The presets are: {', '.join(PRESETS)}.")
        if unknown := given.keys() - _DEFAULTS.keys():
            raise UserError(f"{min(unknown)} is no option of a model. The options are: {', '.join(_DEFAULTS)}.")
        self._values = {**_DEFAULTS, **PRESETS[preset], **given}

    def _one_of(self, name: str, *choices: str) -> str:
        if (value := self._values[name].lower()) not in choices:
            raise UserError(f"The option {name} is {value}, and must be one of: {', '.join(choices)}.")
        return value

    def _number(self, name: str, least: int) -> int:
        if not (self._values[name].isdecimal() and int(self._values[name]) >= least):
            raise UserError(f"The option {name} is {self._values[name]}, and must be a number of at least {least}.")
        return int(self._values[name])

    def flag(self, name: str) -> bool:
        return self._one_of(name, "true", "false") == "true"

    def layout(self, size: ModelConfig) -> SampleLayout:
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
        listed = Path(self._values["specials_path"]).read_text("utf-8") if self._values["specials_path"] else ""
        specials = [line.partition("\t")[0].strip() for line in listed.splitlines() if line.strip()]
        try:
            return KnoverTokenizer.from_files(spm, vocab, self.flag("do_lower_case"), specials)
        except (KeyError, ValueError, RuntimeError) as error:
            raise UserError(f"{spm} and {vocab} are not Knover's spm.model and vocab.txt ({error!r}).") from None
