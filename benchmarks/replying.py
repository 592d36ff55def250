"""Times the sampling of 20 candidates, against transformers' `generate`. docs/performance.md has the method."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.data.utterances import Utterance
from megaplato.inference.loading import load
from megaplato.inference.options import DecodingOptions
from megaplato.inference.responder import Responder
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import initial_weights
from megaplato.objectives import objective_of
from megaplato.objectives.building import model_from
from megaplato.text.tokenizers import Tokenizer
from megaplato_kernels.linear import has_bf16_matmul

CONTEXT, CANDIDATES, TOKENS, ROUNDS = 100, 20, 20, 5
LAYERS, HIDDEN, HEADS, VOCABULARY = 6, 768, 12, 50_257  # distilgpt2's


class IdTokenizer(Tokenizer):
    """A tokenizer whose texts are token ids written out, so that the benchmark needs no download."""

    size, unknown, opening, closing, mask = VOCABULARY, 0, 1, 2, 3

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*map(int, text.split())] for text in texts]

    def spelling(self, id_: int) -> str:
        return str(id_)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


def ours(context: list[int]) -> Callable[[], list[int]]:
    size, tokenizer = ModelConfig(LAYERS, HIDDEN, HEADS, architecture="gpt2"), IdTokenizer({})
    spec = ModelSpec.of(size, SampleLayout(), VOCABULARY, ObjectiveConfig())
    generator = load(
        model_from(
            spec, tokenizer, initial_weights(objective_of(spec).parameter_shapes(), 0.02, 0, torch.device("cpu"))
        ),
        "cpu",
        None,
    )
    responder = Responder(generator, None, DecodingOptions(samples=CANDIDATES, min_tokens=TOKENS, max_tokens=TOKENS))
    request = Utterance("", Utterance(tokenizer.decode(context[3:])))  # the layout adds three special tokens
    return lambda: [len(candidate.text.split()) for candidate in next(responder.candidates([request]))]


def theirs(context: list[int], dtype: torch.dtype) -> Callable[[], list[int]]:
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_layer=LAYERS, n_embd=HIDDEN, n_head=HEADS)).eval()
    model.to(dtype)
    ids, lengths = torch.tensor([context]), {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    options = {"do_sample": True, "top_k": 10, "num_return_sequences": CANDIDATES, "pad_token_id": 0, **lengths}
    return lambda: [len(row) - CONTEXT for row in model.generate(ids, attention_mask=torch.ones_like(ids), **options)]


def compare_replying() -> None:
    torch.set_num_threads(2)
    context = np.random.default_rng(0).integers(4, VOCABULARY - 1, CONTEXT).tolist()
    sides = {"megaplato": ours(context), "transformers' generate, fp32": theirs(context, torch.float32)}
    if has_bf16_matmul():
        sides["transformers' generate, bf16"] = theirs(context, torch.bfloat16)
    seconds = np.zeros((len(sides), 1 + ROUNDS))
    for round_ in range(1 + ROUNDS):
        for side, reply in enumerate(sides.values()):
            started = time.perf_counter()
            lengths = reply()
            seconds[side, round_] = time.perf_counter() - started
            assert lengths == [TOKENS] * CANDIDATES
    medians = np.median(seconds[:, 1:], axis=1)  # the first round warms up
    print(f"\n{CANDIDATES} sampled candidates of {TOKENS} tokens after {CONTEXT}, at distilgpt2's size")
    for name, median, rounds in zip(sides, medians, seconds[:, 1:], strict=True):
        print(f"{name:40}{median:18.2f} s   {rounds.min():.2f} to {rounds.max():.2f}")
    print(f"{medians[1:].min() / medians[0]:.2f} times as fast as transformers at its best")


if __name__ == "__main__":
    compare_replying()
