"""Small random Llama 3, Qwen2 and Qwen3 models whose tokenizers split text by those families' real rules."""

import inspect
import json
from functools import cache

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from chat_models import MESSAGES, SPECIAL, save_model
from megaplato.interop.hugging_face import open_hugging_face

FAMILIES = "llama", "qwen2", "qwen3"
TEXTS = [
    "I'm sure it's broken, and I don't know why. WE'LL see; they'Re 'ere.",
    "Call 12345678 at 7:40, or pay $1,299.50 in 2026. ½ of ３４",
    "one  two   three\t\tfour \n\n  five      6   7\r\nend",
    "def f(x):\n    if x >= 10:\n        return {'a': x[0]}  # ok\n\n\nprint(f(3));",
    "你好，世界！今天是2026年3月5日，渡轮晚点了吗？Café 🙂🙂",
]
DIALOGUES = [
    MESSAGES,
    MESSAGES[1:],
    [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(TEXTS)],
    [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "\n  Hi!\t \n"}],
]
# Ollama's messages have no names, and it joins those of one role that follow each other.
DIALOGUES_BEYOND_OLLAMA = [
    [*MESSAGES, {"role": "user", "name": "Ann", "content": "Hello."}, {"role": "system", "content": "Be brief."}],
    [{"role": "assistant", "name": "bob_", "content": "Hi."}, {"role": "user", "name": "李娜", "content": "你好"}],
]
SPEAKER = '{{ 7 }}"""\\ `好\x1b[31m\x9b\u202e'  # it holds what each of the files could take for more than text


@cache
def _description(family):
    """The merges are learnt from whole texts, so any other rule gives other ids. The rules are transformers'."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=family == "llama"))
    tokenizer.pre_tokenizer = bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=499, initial_alphabet=bytes_.alphabet(), special_tokens=SPECIAL, show_progress=False
    )
    # Runs of spaces get tokens, as in the real vocabularies. Ollama 0.24's own BPE may merge others in another order.
    spaces = [" " * length for length in range(2, 7)] * 3
    tokenizer.train_from_iterator([*TEXTS, *" ".join(TEXTS).split(), *spaces, "user\n\n", "assistant\n\n"], trainer)
    llama3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
    words = tokenizers.Regex(llama3 if family == "llama" else PRETOKENIZE_REGEX)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), bytes_])
    if family != "llama":
        tokenizer.normalizer = normalizers.NFC()
    if family == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer.to_str()


def gguf_model(family, folder, edit=None, **changed):
    """Returns the import of a model that is saved in `folder`. `edit` may change its tokenizer.json first."""
    description = json.loads(_description(family))
    if edit:
        edit(description)
    save_model(family, folder, max_position_embeddings=2048, **changed)  # so that no dialogue is cut
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return open_hugging_face(str(folder))
