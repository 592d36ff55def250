"""The latent models and the evaluator against Baidu's outputs. Only here do batches have Baidu's pairs and trimming."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
import torch

from fixtures import (
    REFERENCE,
    knover_corpus,
    knover_model,
    loss_and_metrics,
    objective_for,
    reference_json,
    samples_of,
    tensors_of,
)
from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout, TrainConfig
from megaplato.data.sample import Sample
from megaplato.engine.optimizer import build_optimizer
from megaplato.evaluation.dialogues import entries_in
from megaplato.ingest.files import DialogueFiles
from megaplato.interop.knover import knover_name
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network, model_from
from megaplato.objectives.coherence import coherence_batch
from megaplato.objectives.latent import choose_z, latent_batch
from megaplato.objectives.prediction import target_log_probabilities
from megaplato.storage.model_folder import write_model
from megaplato.text.tokenizers.hugging_face import BertTokenizer
from megaplato.training.schedules import learning_rate
from megaplato_kernels.attention.reference import dense_mask


def assert_near(found, expected, tolerance=5e-5):
    if isinstance(expected[0], list) and found.ndim == 1:
        expected = [value for row in expected for value in row]
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=tolerance)


def check_latent_outputs(model, batch, expected):
    """Gives z, and the states of both passes."""
    objective = objective_of(model.spec)
    recognised = objective.states(model, batch)
    logits = objective.posterior_logits(model, recognised[: len(batch.targets)])
    assert_near(logits.softmax(1), expected["posterior"])
    z = choose_z(logits, batch.extras.get("uniform"))
    states = objective.states(model, batch, 1, z)
    assert_near(target_log_probabilities(model, batch, states), expected["token_logprobs"])
    bow = objective.bow_logits(model, states[batch.passes[1].summaries]).log_softmax(1)
    assert_near(bow[batch.targets.rows, batch.targets.ids], expected["bow_logprobs"])
    return z, recognised, states


def test_stage_2_1(tmp_path):
    stored, expected = knover_model("latent"), reference_json("latent/expected.json")["teacher_forced"]
    model, samples = (
        build_network(stored),
        samples_of(knover_corpus("latent/input.tsv", tmp_path / "c"), stored.spec.sample_layout),
    )
    uniform = np.array(expected["gumbel_uniform"], np.float32)
    batch = latent_batch(samples, [sample.without_last() for sample in samples], uniform, stored.tokenizer.mask)
    z, _, states = check_latent_outputs(model, batch, expected)
    assert_near(z, expected["gumbel_weights"])
    assert_near(model.logits(states[batch.passes[1].summaries + 1]).log_softmax(1), expected["first_step_logprobs"])
    size = len(expected["attention_mask_row0"])
    mask = dense_mask(batch.passes[1].packing)[:size, :size].int().tolist()
    assert ["".join(map(str, row)) for row in mask] == expected["attention_mask_row0"]

    loss, metrics = loss_and_metrics(model, batch)
    found = [loss.item(), metrics["loss"], metrics["nll_loss"], metrics["bow_loss"], -metrics["posterior_entropy"]]
    names = "loss", "loss", "token_lm_loss", "token_bow_loss", "entropy_loss"
    assert found == pytest.approx([expected["metrics"][name] for name in names], abs=5e-5)
    assert metrics["latents_in_use"] == 1 and "same z" in objective_of(model.spec).warning(metrics)


def test_stage_2_2():
    model, expected = build_network(knover_model("nsp")), reference_json("nsp/expected.json")
    rows = expected["teacher_forced"]["batch"]
    zeros = [[0] * len(row["token_ids"]) for row in rows]
    pairs = [
        Sample(r["token_ids"], r["type_ids"], r["pos_ids"], z, z, r["tgt_start_idx"])
        for r, z in zip(rows, zeros, strict=True)
    ]
    corruptions = [{at: row["masked_token_ids"][at] for at in row["mlm_positions"]} for row in rows]
    batch, objective = coherence_batch(pairs, [row["label"] for row in rows], corruptions), objective_of(model.spec)
    states = objective.states(model, batch)
    assert_near(objective.class_logits(model, batch, states), [row["class_logits"] for row in rows])
    assert_near(target_log_probabilities(model, batch, states), [row["mlm_logprobs"] for row in rows])
    _, metrics = loss_and_metrics(model, batch)
    found = [metrics[name] for name in ("loss", "mlm_loss", "coherence_loss", "coherence_accuracy")]
    names = "loss", "token_lm_loss", "nsp_loss", "nsp_acc"
    assert found == pytest.approx([expected["teacher_forced"]["metrics"][name] for name in names], abs=5e-5)

    train = TrainConfig(lr=0.01, warmup=2, weight_decay=0.1)
    optimizer = build_optimizer(model, train, None)
    for step, wanted in enumerate(expected["training"]["loss_at_step"], 1):
        loss, _ = loss_and_metrics(model, batch)
        assert loss.item() == pytest.approx(wanted, abs=5e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(train, step, 5)
        optimizer.step()
        optimizer.zero_grad()
    norms = {knover_name(name): tensor.norm().item() for name, tensor in tensors_of(model).items()}
    assert norms == pytest.approx(expected["training"]["l2_norm_after"], abs=2e-3)


PLATO_NAMES = {
    "tokens": "embedder.token_embedding",
    "positions": "embedder.pos_embedding",
    "types": "embedder.type_embedding",
    "turns": "embedder.turn_embedding",
    "input_norm": "embed_layer_norm",
    **dict.fromkeys(("query", "key", "value"), "attn.linear_qkv"),
    **{"output": "attn.linear_out", "attention_norm": "attn_norm"},
    **{"up": "ff.linear_hidden", "down": "ff.linear_out", "ffn_norm": "ff_norm"},
    **{"acts": "post_network", "selection": "discriminator", "bow_table": "bow_predictor"},
}


@pytest.fixture(scope="module")
def plato():
    arrays = {name: torch.from_numpy(array) for name, array in np.load(REFERENCE / "plato1/weights.npz").items()}

    def read(name):
        *block, layer, kind = name.split(".")
        if layer in ("mask", "latents"):
            return arrays["mask_embed"][0] if layer == "mask" else arrays["latent_embeddings"]
        theirs = f"layer_{block[1]}.{PLATO_NAMES[layer]}" if block else PLATO_NAMES[layer]
        tensor = arrays[f"{theirs}.{'scale' if name.endswith('norm.weight') else kind}"]
        tensor = tensor if "embedder" in theirs else tensor.t()
        return tensor.chunk(3)[("query", "key", "value").index(layer)] if "qkv" in theirs else tensor

    tokenizer = BertTokenizer.from_json(tokenizers.BertWordPieceTokenizer(str(REFERENCE / "plato1/vocab.txt")).to_str())
    layout = SampleLayout(30, 16, 30, max_turns=15, style="plato", max_utterance=14, max_sentence=6)
    size = ModelConfig(2, 32, 4, positions=64, architecture="plato")
    return model_from(ModelSpec.of(size, layout, 97, ObjectiveConfig("plato", 4)), tokenizer, read)


def plato_samples(plato):
    messages = DialogueFiles([REFERENCE / "plato1/input.txt"])
    return [e.utterance.sample(plato.spec.sample_layout, plato.tokenizer) for e in entries_in(messages) if e.is_target]


def test_plato_ids(plato):
    for sample, record in zip(plato_samples(plato), reference_json("plato1/expected.json")["records"], strict=True):
        ours = {"token": sample.tokens, "type": sample.types, "turn": sample.turns, "pos": sample.positions}
        assert ours == {name: record[f"src_{name}"] + record[f"tgt_{name}"] for name in ours}
        assert sample.prefix == len(record["src_token"])


@pytest.mark.parametrize("z", ["argmax_z", "gumbel_z"])
def test_plato(plato, z):
    model, samples, expected = build_network(plato), plato_samples(plato), reference_json("plato1/expected.json")[z]
    longest = max(len(sample.targets) for sample in samples)

    def pair(context, reply):
        """Baidu's code drops the last column of the padded batch, so its longest replies lose their closing token."""
        rows = (
            ours[: context.prefix] + theirs[reply.prefix :][:longest]
            for ours, theirs in zip(context.ids, reply.ids, strict=True)
        )
        return Sample(*rows, context.prefix)

    pairs = [*map(pair, samples, samples), *map(pair, samples, samples[1:] + samples[:1])]
    uniform = np.array(expected["gumbel_uniform"], np.float32) if z == "gumbel_z" else None
    batch = latent_batch(samples, pairs, uniform, plato.tokenizer.mask)
    _, recognised, _ = check_latent_outputs(model, batch, expected)
    assert_near(model.selection(recognised)[:, 0].sigmoid(), expected["positive_probs"] + expected["negative_probs"])
    loss, metrics = loss_and_metrics(model, batch)
    assert [loss.item(), metrics["loss"]] == pytest.approx([expected["metrics"]["loss"]] * 2, abs=2e-4)
    found = [metrics[name] for name in ("nll_loss", "bow_loss", "selection_loss")]
    assert found == pytest.approx([expected["metrics"][name] for name in ("token_nll", "token_bow", "dis")], abs=5e-5)


@pytest.fixture
def score(command, tmp_path):
    def score(stored, file, evaluator=None):
        write_model(replace(stored, evaluator=evaluator), tmp_path / "model")
        code, output, errors = command("score", tmp_path / "model", REFERENCE / file)
        assert code == 0, errors
        lines = [json.loads(line) for line in output.splitlines()]
        return {key: [line[key] for line in lines] for key in lines[0]}

    return score


def test_scoring_a_generator(score):
    expected = reference_json("xl/expected.json")["teacher_forced"]["token_logprobs"]
    for ours, theirs in zip(score(knover_model("xl"), "xl/input.tsv")["token_logprobs"], expected, strict=True):
        assert ours == pytest.approx(theirs, abs=5e-5)


def test_scoring_a_latent_model_with_its_evaluator(score):
    found = score(knover_model("latent"), "latent/input.tsv", knover_model("nsp"))
    assert_near(torch.tensor(found["posterior"]), reference_json("latent/expected.json")["teacher_forced"]["posterior"])
    assert_near(torch.tensor(found["coherence"]), reference_json("nsp/expected.json")["coherence_scores"])
    assert len(found["token_logprobs"]) == 5


def test_scoring_plato(score, plato):
    found, expected = score(plato, "plato1/input.txt"), reference_json("plato1/expected.json")["argmax_z"]
    for row in 0, 1, 3, 4:  # row 2 is the longest, whose closing token Baidu's recognition misses
        assert found["token_logprobs"][row] == pytest.approx(expected["token_logprobs"][row], abs=5e-5)
        assert found["coherence"][row] == pytest.approx(expected["positive_probs"][row], abs=5e-5)


def test_an_evaluator_does_not_chat(command, tmp_path):
    write_model(knover_model("nsp"), tmp_path / "model")
    assert re.search("error: .* evaluator", command("chat", tmp_path / "model")[2])


def latent_warning(entropy, in_use):
    return objective_for(SampleLayout(), "latent").warning({"posterior_entropy": entropy, "latents_in_use": in_use})


def test_a_flat_posterior_is_a_collapse_too():
    assert "equally likely" in latent_warning(2.99, 20)
    assert latent_warning(1.0, 8) is None


def test_the_advice_on_a_collapse_does_not_flip_with_a_small_change():
    assert "raise train.lr" in latent_warning(2.98, 1) and "raise train.lr" in latent_warning(2.93, 1)
    raising, lowering = (
        [entropy for entropy in np.linspace(0, 2.99, 300) if advice in latent_warning(entropy, 1)]
        for advice in ("raise train.lr", "Lower train.lr")
    )
    assert min(raising) - max(lowering) > 1
