"""Trains transformers' GPT-2, in the shape of a megaplato model, in a plain loop. It is the baseline to time."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from stepping import Steps
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

from megaplato.config import Config
from megaplato.data.corpus import Corpus
from megaplato_kernels.linear import has_bf16_matmul


class TokenSequence(NamedTuple):
    tokens: list[int]
    first_target: int


def steps(config: Config, corpus: Corpus, batches: Iterable[list[TokenSequence]]) -> Steps:
    """Yields after each step. All but the last have at least as many tokens as megaplato's. FLOPs are not counted."""
    size = config.model
    shape = GPT2Config(
        vocab_size=corpus.tokenizer.size,
        n_positions=config.data.longest,
        n_embd=size.hidden,
        n_layer=size.layers,
        n_head=size.heads,
        activation_function="gelu",  # ours, and faster than GPT-2's own approximation
        bos_token_id=corpus.tokenizer.opening,
        eos_token_id=corpus.tokenizer.closing,
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), size.dropout),
    )
    model = GPT2LMHeadModel(shape).train()
    model.loss_type = "ForCausalLM"
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), 0

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches:
        ids = pad_sequence([torch.tensor(each.tokens) for each in batch], batch_first=True, padding_value=-100)
        is_context = torch.arange(ids.size(1)) < torch.tensor([each.first_target for each in batch])[:, None]
        # With padding on the right, the causal mask already hides it, and attention is faster with no other mask.
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16_matmul()):
            loss = model(ids.clamp(min=0), labels=ids.masked_fill(is_context, -100)).loss
        loss.backward()
        tokens += sum(len(each.tokens) - 1 for each in batch)
        if tokens >= config.train.batch_tokens:
            update()
            yield tokens, 0
            tokens = 0
    if tokens:
        update()
        yield tokens, 0
