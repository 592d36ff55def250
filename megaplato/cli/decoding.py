"""The options of every command that runs a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.inference.settings import InferenceSettings

Model = Annotated[Path, Argument(metavar="MODEL", help="A model folder, a run folder or a checkpoint.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the visible GPUs, if any.")]
Dtype = Annotated[
    str | None,
    Option(
        help="fp32, bf16 or fp16. Default: half precision on a GPU; on a CPU fp32, with bf16 matmuls if it has them."
    ),
]


def inference_options(
    strategy: Annotated[
        str | None, Option(help="greedy, topk, topp, topk_topp or beam. Default: the model's own.")
    ] = None,
    top_k: Annotated[
        int | None, Option(help="Sample from this many of the likeliest tokens. Default: 10; 40 in a chat template.")
    ] = None,
    top_p: Annotated[float | None, Option(help="The probability mass for nucleus sampling. Default: 0.9.")] = None,
    beams: Annotated[int | None, Option(help="The width of a beam search. Default: 10; 5 for PLATO.")] = None,
    samples: Annotated[
        int | None,
        Option(help="Candidates to sample. Default: 20; 1 for each z of a latent model; 1 in a chat template."),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="The sampling temperature. Default: 1; 0.7 in a chat template.")
    ] = None,
    min_tokens: Annotated[int | None, Option(help="The fewest tokens in a reply. Default: 1.")] = None,
    max_tokens: Annotated[
        int | None,
        Option(help="The most tokens in a reply. Default: 64; in a chat template, all that the context holds."),
    ] = None,
    length_penalty: Annotated[
        float | None, Option(help="Divide the log-probability by ((5 + length) / 6) to this power. Default: by length.")
    ] = None,
    block_ngrams: Annotated[int | None, Option(metavar="N", help="Never repeat an N-gram.")] = None,
    repetition_penalty: Annotated[
        bool | None,
        Option(help="Rank candidates last if they repeat a trigram or never end. Default: on, except for PLATO."),
    ] = None,
    seed: Annotated[int | None, Option(help="Makes the replies repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End a reply before this. Repeatable.")] = None,
    think: Annotated[
        bool | None, Option(help="Ask for reasoning before each reply. Default: as the model was trained.")
    ] = None,
    ranker: Annotated[Path | None, Option(metavar="MODEL", help="An evaluator to rank the candidates.")] = None,
    device: Device = None,
    dtype: Dtype = None,
) -> InferenceSettings:
    decoding = dict(locals())
    return InferenceSettings(decoding.pop("ranker"), decoding.pop("device"), decoding.pop("dtype"), decoding)
