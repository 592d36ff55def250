"""The real chat templates in TRL's package, each with a small tokenizer that has its control tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
_SPECIAL = (
    r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</?(?:assistant|user|system)>|\[/?[A-Z_]{4,}\]|\[gMASK\]|〈\|EOS\|〉"
)
_PLAIN = r"</?(?:think|tool_call|tool_response)>"  # added tokens that are not special, as in Qwen's vocabulary


def jinja_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def description_of(name):
    """A token for each byte, and two that span a line feed, as a real vocabulary has."""
    merges = [("Ċ", "Ċ"), (">", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    jinja = jinja_of(name)
    tokenizer.add_special_tokens(
        [*NAMED.values(), "<|user|>", "<|assistant|>", *sorted({*re.findall(_SPECIAL, jinja)})]
    )
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted({*re.findall(_PLAIN, jinja)})])
    return tokenizer.to_str().encode()
