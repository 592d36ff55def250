"""The losses on trees, against their definitions with one reply at a time, and against TRL's."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from chat_models import with_layout
from fixtures import TOKENIZER, random_model, tensors_of
from megaplato.config import LoraConfig, SampleLayout
from megaplato.data.batch import Pass
from megaplato.data.comparisons import cutting
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import sample_of
from megaplato.data.sample_set import SampleSet
from megaplato.interop.hugging_face import open_hugging_face, to_transformers
from megaplato.model.dropout import NO_DROPOUT
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.objectives.metric_sums import MetricSums
from megaplato.objectives.objective import MicroBatch
from megaplato.objectives.preference import with_other_reply
from megaplato.storage.locate import open_model
from preferences import prepared, rated_forest, step_loss, trained_by, whole_step
from wrapped_models import save_wrapped, their_model

GROUP = "Ann", "Bo", "Cy", "Di"
OWN_LAYOUTS = {
    "plato2": SampleLayout(40, 16, position_style="relative"),
    "plato": SampleLayout(40, 16, style="plato", max_turns=3),
    "thread": SampleLayout(40, 16, style="thread"),
}


@pytest.fixture
def model_for(chat_model, tmp_path):
    """Gives a model with this objective, in one of our own layouts, in a chat template, or with an adapter."""

    def stored(kind, name):
        if kind in OWN_LAYOUTS:
            return random_model(TOKENIZER, OWN_LAYOUTS[kind], name, roles=4)
        if kind == "lora":
            source = save_wrapped("gemma2", tmp_path / "hf")
            return trained_by(open_hugging_face(str(source), lora=LoraConfig(4, 8.0, "bf16")), name)
        model = trained_by(open_model(chat_model("qwen3")[1]), name)
        return with_layout(model, max_context=60, max_response=20) if kind == "cut" else model

    return stored


def moved(model):
    """Returns a copy with other weights."""
    torch.manual_seed(0)
    policy = deepcopy(model)
    for parameter in policy.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return policy


def log_probability(model, sample):
    """By the plain cross-entropy, with the sample alone."""
    logits = model.logits(objective_of(model.spec).states(model, generation_batch([sample])))
    return logits.double().log_softmax(1)[range(len(sample.targets)), sample.targets].sum()


def pair_alone(corpus, pair, layout):
    """In a chat template, both replies lose as many turns as either must."""
    if not style_of(layout).is_templated:
        return [corpus.sample(node, layout) for node in pair]
    turns = [corpus.text_turn(node) for node in reversed([*corpus.ancestors(pair[0])])]
    chats = [corpus.chat(node, turns, layout) for node in pair]
    dropped = max(chat.fitted(chat.exchange, layout.longest).dropped for chat in chats)
    return [sample_of(*(ids.tolist() for ids in chat.exchange(dropped)[:2])) for chat in chats]


def pairs_alone(mixture, layout):
    (corpus,) = mixture.corpora
    pairs = (pair_alone(corpus, pair, layout) for pair in corpus.pairs["train"].tolist())
    return [pair for pair in pairs if all(pair) and max(len(each.tokens) for each in pair) <= layout.longest]


def assert_same_gradients(loss, expected, model):
    parameters = [*model.parameters()]
    ours, theirs = (
        torch.cat([each.flatten() for each in torch.autograd.grad(each, parameters, materialize_grads=True)])
        for each in (loss, expected)
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()


@pytest.mark.parametrize("kind", [*OWN_LAYOUTS, "chat", "cut", "lora"])
def test_dpo_on_trees_equals_the_pairs_one_by_one(model_for, tmp_path, monkeypatch, kind):
    if kind == "chat":  # so that some families are parted
        monkeypatch.setattr(cutting, "_MOST_TOKENS", 110)
    stored = model_for(kind, "dpo")
    corpus = prepared(rated_forest(1, 3, GROUP), tmp_path / "corpus", stored.tokenizer)
    policy = moved(reference := build_network(stored))
    loss, metrics = step_loss(corpus, policy, reference)

    pairs = pairs_alone(corpus, stored.spec.sample_layout)
    new, old = (
        torch.stack([log_probability(model, each) for pair in pairs for each in pair]).view(-1, 2)
        for model in (policy, reference)
    )
    margins = -0.1 * (new - old.detach()).diff()
    expected = -logsigmoid(margins).mean() - 0.2 * new[:, 0].sum() / sum(len(pair[0].targets) for pair in pairs)
    assert_same_gradients(loss, expected, policy)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["accuracy"] == pytest.approx((margins > 0).double().mean().item()) and len(pairs) > 15
    fed = sum(batch.passes[0].num_tokens for batch in whole_step(corpus, stored.spec)[1].batches.values())
    assert fed < 0.7 * sum(len(each.tokens) for pair in pairs for each in pair)


def test_dpo_starts_at_ln_2(model_for, tmp_path):
    stored = model_for("chat", "dpo")
    model = build_network(stored)
    _, metrics = step_loss(prepared(rated_forest(2, 3), tmp_path / "corpus", stored.tokenizer), model, model)
    assert metrics["preference_loss"] == pytest.approx(math.log(2)) and metrics["accuracy"] == 0.5


@pytest.mark.parametrize("name", ["dpo", "kto", "diamante"])
@pytest.mark.parametrize("kind", ["plato2", "chat"])
def test_a_batch_fits_its_plan_and_its_loss_needs_no_sync(model_for, tmp_path, kind, name):
    """A pipeline's buffers hold no more than was planned. A `meta` tensor raises if the host reads it."""
    stored = model_for(kind, name)
    loader, step = whole_step(prepared(rated_forest(6, 4), tmp_path / "corpus", stored.tokenizer), stored.spec, 600)
    objective, meta = loader.objective, torch.device("meta")
    assert max(batch.passes[0].num_tokens for batch in (*step.batches.values(), *step.previews.values())) <= 600
    assert loader.corpus.longest < 600
    keys, lengths = loader.at(positions := np.arange(loader.epoch_size))
    chosen = SampleSet(loader.corpus, "train", stored.spec.sample_layout, 0, keys, positions, lengths)
    for batcher in filter(None, (objective, objective.preview)):
        rows = [batcher.batch(chosen.subset([at])).passes[0].num_tokens for at in positions]
        assert (rows <= batcher.token_counts(chosen)).all()
        assert max(rows) <= (loader.corpus.longest + cutting.MOST_REPLIES) * objective.pairs_per_sample

    with meta:
        model, one = objective.network(), torch.ones(())
    previewed = {"mismatched_log_ratio": 1.0, "mismatched": 1}
    micro = MicroBatch(step.batches[0].to(meta), NO_DROPOUT, one, one, MetricSums(objective.sums, meta), previewed)
    loss = objective.run_stage(model, micro, 0, range(stored.spec.layers), None).loss
    assert all(each.is_meta for each in torch.autograd.grad(loss, [*model.parameters()]))


def mismatched_samples(corpus, spec):
    """Each context is followed by the text of another reply."""
    loader, _ = whole_step(corpus, spec)
    keys, lengths = loader.at(np.arange(loader.epoch_size))
    chosen = SampleSet(loader.corpus, "train", spec.sample_layout, 0, keys, keys, lengths)
    found = []
    for key, other in zip(keys.tolist(), loader.objective.preview._replies(chosen), strict=True):
        own = loader.corpus.samples_in(key, spec.sample_layout)[0]
        found.append(sample := with_other_reply(chosen, own, other))
        assert sample.tokens[: own.prefix + 1] == own.tokens[: own.prefix + 1] and sample.targets != own.targets
    return found


@pytest.mark.parametrize("kind", ["plato2", "chat", "lora"])
@pytest.mark.parametrize("has_baseline", [False, True])
def test_kto_on_trees_equals_the_replies_one_by_one(model_for, tmp_path, kind, has_baseline):
    """Swapping the two models turns the baseline's sign, so one of the two cases has it floored."""
    stored = trained_by(model_for(kind, "kto"), "kto", bad_weight=1.5)
    corpus = prepared(rated_forest(3, 3), tmp_path / "corpus", stored.tokenizer)
    policy = moved(reference := build_network(stored))

    def log_ratios(samples):
        return torch.stack(
            [log_probability(policy, each) - log_probability(reference, each).item() for each in samples]
        )

    baseline = log_ratios(mismatched_samples(corpus, stored.spec)).mean().item()
    if (baseline > 0) != has_baseline:
        policy, reference, baseline = reference, policy, -baseline
    loss, metrics = step_loss(corpus, policy, reference)

    labels = corpus.corpora[0].labels["train"]
    ratios = log_ratios([corpus.sample(node, stored.spec.sample_layout) for node in labels["node"].tolist()])
    gains = 0.1 * (ratios - max(0, baseline))
    expected = torch.where(
        torch.tensor(labels["is_good"].tolist()), 1 - gains.sigmoid(), 1.5 * (1 - (-gains).sigmoid())
    )
    assert_same_gradients(loss, expected.mean(), policy)
    assert metrics["kl"] == pytest.approx(max(0, baseline), abs=1e-4) and (metrics["kl"] > 0) == has_baseline


@pytest.mark.parametrize("kind", ["plato2", "thread", "chat"])
def test_diamante_follows_its_definition(model_for, tmp_path, kind):
    stored = model_for(kind, "diamante")
    if kind == "chat":
        read, shapes = stored.read, objective_of(stored.spec).parameter_shapes()
        fresh = {name: torch.randn(shapes[name]) for name in shapes.keys() - stored.shapes.keys()}
        stored = replace(stored, shapes=shapes, weights=lambda name: fresh[name] if name in fresh else read(name))
    corpus = prepared(rated_forest(4, 3), tmp_path / "corpus", stored.tokenizer)
    model, layout, objective = build_network(stored), stored.spec.sample_layout, objective_of(stored.spec)
    loss, _ = step_loss(corpus, model)

    def score(sample):
        """From the state of the last token, with all of the sample fed."""
        inputs = Pass.of([sample], [[len(sample.tokens) - 1]], full=False, summarised=True)
        batch = replace(generation_batch([sample]), passes=(inputs,))
        return model.preference(objective.states(model, batch))[0, 0]

    loader, _ = whole_step(corpus, stored.spec)
    keys, lengths = loader.at(positions := np.arange(loader.epoch_size))
    chosen = SampleSet(loader.corpus, "train", layout, 0, keys, positions, lengths)
    parents, randoms = corpus.corpora[0].nodes["parent"], [reply for _, reply in objective._random(chosen)]
    random_of = {parents[loader.corpus.replies_in(key)[0]]: reply for key, reply in zip(keys, randoms, strict=True)}
    terms, nll, tokens = [], 0, 0
    for pair in corpus.corpora[0].pairs["train"].tolist():
        best, worse = (corpus.sample(node, layout) for node in pair)
        a, b, c = map(score, (best, worse, with_other_reply(chosen, best, random_of[parents[pair[0]]])))
        terms += [-logsigmoid(a - b), -logsigmoid(a - c), -logsigmoid(b - c)]
        nll, tokens = nll - log_probability(model, best), tokens + len(best.targets)
    assert_same_gradients(loss, torch.stack(terms).mean() + nll / tokens, model)
    assert objective.coherences(model, [best, worse], 0) == pytest.approx(
        [a.sigmoid().item(), b.sigmoid().item()], 1e-4
    )
    assert randoms != [reply for _, reply in objective._random(replace(chosen, positions=positions + len(keys)))]


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_on_pairs_the_loss_and_the_gradients_equal_trls(chat_model, tmp_path, name):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    source, folder = chat_model("qwen2")
    stored = trained_by(open_model(folder), name)
    layout = stored.spec.sample_layout
    messages = rated_forest(5, 8, depth=2, widest=2)
    if name == "kto":  # one reply to each prompt, so that each has a mismatched one, as in TRL
        messages = [replace(each, rank=None, thumb=at % 2 == 0) for at, each in enumerate(messages) if at % 3 < 2]
    corpus = prepared(messages, tmp_path / "corpus", stored.tokenizer)
    policy = moved(reference := build_network(stored))
    if name == "kto" and not step_loss(corpus, policy, reference)[1]["kl"]:
        policy, reference = reference, policy
    loss, metrics = step_loss(corpus, policy, reference)
    loss.backward()

    def in_their_terms(tensors):
        exported, _ = to_transformers(replace(stored, weights=tensors.__getitem__))
        return {name: read() for name, read in exported.tensors.items()}

    their_policy, their_reference = their_model(source), their_model(source)
    for theirs, ours in (their_policy, policy), (their_reference, reference):
        theirs.load_state_dict(in_their_terms(tensors_of(ours)), strict=False)
    if name == "dpo":
        settings = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.2]}
        rows = [
            {"prompt_ids": good.tokens[: good.prefix + 1], "chosen_ids": good.targets, "rejected_ids": bad.targets}
            for good, bad in pairs_alone(corpus, layout)
        ]
    else:
        settings, rows = {}, []
        others = {
            tuple(each.tokens[: each.prefix + 1]): each.targets for each in mismatched_samples(corpus, stored.spec)
        }
        for node, is_good in corpus.corpora[0].labels["train"].tolist():
            sample = corpus.sample(node, layout)
            prompt = sample.tokens[: sample.prefix + 1]
            rows.append({"prompt_ids": prompt, "completion_ids": sample.targets, "label": is_good})
            rows[-1]["KL_completion_ids"] = others[tuple(prompt)]
        assert metrics["kl"] > 0

    class Trainer(getattr(trl, f"{name.upper()}Trainer")):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "max_length": None}
    config = getattr(trl, f"{name.upper()}Config")(tmp_path / "trl", **plain, **settings)
    trainer = Trainer(
        their_policy,
        their_reference,
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(source),
    )
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5) and len(rows) >= 5
    gradients = in_their_terms(tensors_of(policy, lambda parameter: parameter.grad))
    largest = max(each.grad.abs().max() for each in their_policy.parameters())
    worst = max((gradients[key] - each.grad).abs().max() for key, each in their_policy.named_parameters())
    print(abs(loss.item() / expected.item() - 1), worst / largest)
    assert worst < 1e-5 * largest
