"""Small corpora and models that several tests use, Knover's reference ones among them."""

import json
from pathlib import Path

import torch

from megaplato.config import ModelConfig, SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.prepare import prepare
from megaplato.data.readers import read_messages
from megaplato.data.tokenizers.knover import KnoverTokenizer
from megaplato.interop.knover import knover_weights
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel, fresh_weights

REFERENCE = Path(__file__).with_name("reference")
ROOT = Path(__file__).parents[1]


def reference_json(name):
    return json.loads((REFERENCE / name).read_text())


def knover_tokenizer(lower_case=False):
    return KnoverTokenizer.from_files(REFERENCE / "spm.model", REFERENCE / "vocab.txt", lower_case)


def knover_layout(options):
    return SampleLayout(
        max_context=options["max_src_len"],
        max_response=options["max_tgt_len"],
        max_knowledge=options.get("max_knowledge_len", 0),
        position_style=options.get("position_style", "continuous"),
        truncate_first_turn=options.get("truncate_first_turn", False),
        knowledge_position="before_context" if options.get("knowledge_position") == "pre_src" else "after_context",
        knowledge_order=options.get("knowledge_style", "original"),
        knowledge_truncate=options.get("knowledge_truncate", "right"),
    )


def knover_corpus(file, folder, lower_case=False):
    sources = {split: read_messages([REFERENCE / file]) for split in ("train", "valid")}
    prepare(sources, folder, knover_tokenizer(lower_case))
    return Corpus(folder)


def knover_model(name, checkpoint="checkpoint"):
    config = reference_json(f"{name}/config.json")
    size = ModelConfig(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        heads=config["num_attention_heads"],
        ffn=config.get("inner_hidden_size"),
        positions=config["max_position_embeddings"],
        types=config["type_vocab_size"],
        roles=config.get("role_type_size", 0),
    )
    layout = knover_layout(reference_json(f"{name}/expected.json")["options"])
    spec = ModelSpec.of(size, layout, config["vocab_size"])
    return StoredModel(spec, knover_tokenizer(), knover_weights(REFERENCE / name / checkpoint))


def random_model(tokenizer, layout, **size):
    spec = ModelSpec.of(ModelConfig(**{"layers": 2, "hidden": 32, "heads": 4} | size), layout, tokenizer.size)
    return StoredModel(spec, tokenizer, fresh_weights(spec, 0.3, 0, torch.device("cpu")))


def samples_of(corpus, layout, count=None):
    return [sample for reply in corpus.replies["train"][:count] if (sample := corpus.sample(reply, layout))]
