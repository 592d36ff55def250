"""Small corpora and models that several tests use, Knover's reference ones among them."""

import json
import math
from pathlib import Path

import numpy as np
import torch

from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.mixture import Mixture
from megaplato.data.sample_set import SampleSet
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.knover import open_knover
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import initial_weights
from megaplato.objectives import OBJECTIVES, objective_class, objective_of
from megaplato.objectives.building import model_from
from megaplato.objectives.metric_sums import MetricSums
from megaplato.objectives.objective import Backends, MicroBatch
from megaplato.parallel.layers import collect_placements
from megaplato.text.message import Message
from megaplato.text.tokenizers.knover import KnoverTokenizer
from megaplato.training.compose import compose_runs

REFERENCE = Path(__file__).with_name("reference")
ROOT = Path(__file__).parents[1]
# Those whose samples are single replies. The others are tested on rated trees.
PLAIN_OBJECTIVES = [name for name in OBJECTIVES if not objective_class(name).comparisons]


# The tests of decoding run on a GPU if there is one. They ask for fp32, which their tolerances are made for.
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def compose_config(overrides):
    return compose_runs(overrides).whole


def reference_json(name):
    return json.loads((REFERENCE / name).read_text())


def knover_tokenizer(lower_case=False):
    return KnoverTokenizer.from_files(REFERENCE / "spm.model", REFERENCE / "vocab.txt", lower_case)


TOKENIZER = knover_tokenizer()


def chain(thread, *texts):
    return [
        Message(thread, str(i), str(i - 1) if i else None, None, text, source=f"line {i + 1}")
        for i, text in enumerate(texts)
    ]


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
    sources = {split: DialogueFiles([REFERENCE / file]) for split in ("train", "valid")}
    prepare(sources, folder, knover_tokenizer(lower_case))
    return Corpus(folder)


def knover_model(name, checkpoint="checkpoint"):
    options = {key: str(value) for key, value in reference_json(f"{name}/expected.json")["options"].items()}
    files = f"{name}/{checkpoint}", f"{name}/config.json", "spm.model", "vocab.txt"
    return open_knover(*(REFERENCE / file for file in files), options, None)


def random_model(tokenizer, layout, objective="generation", **size):
    size = ModelConfig(**{"layers": 2, "hidden": 32, "heads": 4} | size)
    spec = ModelSpec.of(size, layout, tokenizer.size, ObjectiveConfig(objective, latents=4))
    return model_from(
        spec, tokenizer, initial_weights(objective_of(spec).parameter_shapes(), 0.3, 0, torch.device("cpu"))
    )


def tensors_of(model, of=lambda parameter: parameter.detach()):
    """A whole network's tensors, or their gradients, by the names that they are stored under."""
    found = {}
    for parameter, placements in collect_placements(model).items():
        runs = of(model.get_parameter(parameter)).flatten().split([math.prod(p.size) for p in placements.values()])
        found |= {name: run.view(p.size) for (name, p), run in zip(placements.items(), runs, strict=True)}
    return found


def objective_for(layout, name="generation"):
    return objective_of(ModelSpec.of(ModelConfig(), layout, 0, ObjectiveConfig(name)))


def sample_set(corpus, layout, count=None):
    """The corpus's first training samples that are not skipped."""
    replies = corpus.replies["train"][corpus.lengths(corpus.replies["train"], layout) > 0][:count]
    lengths = corpus.lengths(replies, layout)
    return SampleSet(Mixture([[corpus]]), "train", layout, 0, replies, np.arange(len(replies)), lengths)


def logits_of(model, batch, backend=None):
    return model.logits(objective_of(model.spec, Backends(backend)).states(model, batch))


def loss_and_metrics(model, batch, dropout=NO_DROPOUT):
    """Of a batch as a whole step, with no engine."""
    objective, device = objective_of(model.spec), batch.targets.ids.device
    weights = (torch.ones((), device=device) / max(1, len(each)) for each in (batch.targets.ids, batch.targets))
    micro, x, total = MicroBatch(batch, dropout, *weights, MetricSums(objective.sums, device)), None, 0
    for number in range(objective.passes):
        x, loss = objective.run_stage(model, micro, number, range(model.spec.layers), x)
        total += 0 if loss is None else loss
    return total, None if total.is_meta else objective.metrics(
        dict(zip(objective.sums, micro.metric_sums.values.tolist(), strict=True))
    )


def samples_of(corpus, layout, count=None):
    return [sample for reply in corpus.replies["train"][:count] if (sample := corpus.sample(reply, layout))]
