"""Small random Llama, Qwen and GPT-2 models, as transformers saves them, with templates that have each one's quirks."""

from dataclasses import replace
from functools import cache
from itertools import islice

import tokenizers
import torch
from tokenizers import pre_tokenizers

from fixtures import logits_of
from megaplato.inference.requests import request_for
from megaplato.ingest.chitchat import read_chitchat
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|bos|>", "<|head|>", "<|/head|>", "<|eot|>", "<|spare|>"]
TEMPLATES = {
    # Its own BOS, a system prompt that is always there and has today's date, and trimmed texts.
    "llama": (
        "{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y') %}{% endif %}"
        "{{ bos_token }}<|head|>system<|/head|>\n\nIt is {{ date_string }}.\n\n"
        "{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}{% endif %}<|eot|>"
        "{% for m in messages if m.role != 'system' %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>"
        "{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
    ),
    # A default system prompt.
    "qwen2": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # A block for reasoning, in the last reply alone.
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if loop.last and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    ),
    "gpt2": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_CONFIGS = {
    "llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True, "rms_norm_eps": 1e-3},
}
MESSAGES = [
    {"role": "system", "content": "You sell tickets."},
    {"role": "user", "content": "Is the 7:40 ferry late?\n\nCafé, 你好 🙂"},
    {"role": "assistant", "content": "Yes, a little."},
    {"role": "user", "content": "How much?"},
]


@cache
def _description(special):
    """Like Qwen's, it joins a line feed to the punctuation before it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+")
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), bytes_])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    texts = [message.text + "\n" for message in islice(read_chitchat(), 2000)] + ["user\n\nassistant_\n"] * 500
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=501, initial_alphabet=bytes_.alphabet(), special_tokens=list(special), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def save_model(family, folder, dtype=torch.float32, template=None, **changed):
    """Its table is padded beyond its tokenizer. The Llama is untied, and in shards."""
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    settings = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
    if family != "gpt2":
        settings = _SIZE | _CONFIGS[family] | {"num_key_value_heads": 2, "max_position_embeddings": 512}
    ids = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | ids | changed))
    for parameter in model.parameters():  # gains and biases too, which would otherwise be 1 and 0
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size="50KB" if family == "llama" else "1GB")
    inner = tokenizers.Tokenizer.from_str(_description(tuple(SPECIAL[:1] if family == "gpt2" else SPECIAL)))
    named = {"eos_token": "<|endoftext|>", "bos_token": "<|bos|>" if family == "llama" else None}
    template = template or TEMPLATES[family]
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **named).save_pretrained(folder)
    return folder


def with_layout(model, **changed):
    return replace(model, spec=replace(model.spec, sample_layout=replace(model.spec.sample_layout, **changed)))


def their_ids(folder, messages, **variables):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]


def our_sample(stored, messages, reply=(), speaker=None):
    layout = stored.spec.sample_layout
    request = request_for(messages, speaker, (), (), layout.speaker if layout.labels == "names" else None)
    return request.fitted(layout, stored.tokenizer, list(reply))


@torch.no_grad()
def logit_difference(stored, folder, messages=MESSAGES):
    """The largest, from transformers' logits, over a reply."""
    from transformers import AutoModelForCausalLM

    sample = our_sample(stored, messages, stored.tokenizer.encode(["Ten minutes, I am sorry to say."])[0])
    ours = logits_of(build_network(stored), generation_batch([sample]))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([sample.tokens[:-1]]))
    return float((ours - theirs.logits[0, sample.prefix :]).abs().max())


def their_reply(folder, messages, most_tokens, **variables):
    """By greedy decoding, with the folder's own tokenizer class and generation settings."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([their_ids(folder, messages, **variables)])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=most_tokens)
    # We drop the half of a character that a reply is cut off in.
    return tokenizer.decode(out[0, ids.size(1) :], skip_special_tokens=True).rstrip("\ufffd")
