import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fixtures import (
    PLAIN_OBJECTIVES,
    REFERENCE,
    knover_corpus,
    knover_model,
    logits_of,
    loss_and_metrics,
    random_model,
    reference_json,
    sample_set,
    samples_of,
)
from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.errors import UserError
from megaplato.interop.paddle import read_tensor
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.stages import split_layers
from megaplato.model.weights import initial_weights
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network
from megaplato.objectives.generation import generation_batch
from megaplato.objectives.prediction import target_log_probabilities
from megaplato_kernels.attention.reference import dense_mask

LAYOUT = SampleLayout(max_context=48, max_response=16)


def loss_and_gradients(model, batch, dropout):
    loss, _ = loss_and_metrics(model, batch, dropout)
    return loss, torch.autograd.grad(loss, [*model.parameters()])


@pytest.mark.parametrize("backend", ["cpu", "batched"])
@pytest.mark.parametrize("name", ["stage1", "xl"])
def test_masks_and_log_probabilities_equal_knovers(name, backend, tmp_path):
    model, expected = build_network(knover_model(name)), reference_json(f"{name}/expected.json")["teacher_forced"]
    samples = samples_of(knover_corpus(f"{name}/input.tsv", tmp_path / "corpus"), model.spec.sample_layout)
    mask = dense_mask(generation_batch(samples[:1]).passes[0].packing).int().tolist()
    assert ["".join(map(str, row)) for row in mask] == expected["attention_mask_row0"]

    batch = generation_batch(samples)
    logits = logits_of(model, batch, backend)
    targets = torch.tensor([value for row in expected["token_logprobs"] for value in row])
    found = target_log_probabilities(model, batch, objective_of(model.spec).states(model, batch))
    torch.testing.assert_close(found, targets, rtol=0, atol=5e-5)
    first = logits[[span.query_start for span in batch.passes[0].output_packing.spans]].log_softmax(1)
    torch.testing.assert_close(first, torch.tensor(expected["first_step_logprobs"]), rtol=0, atol=5e-5)


@pytest.mark.parametrize("keep", [0, 10, 23, -4])
def test_a_tensor_file_that_is_cut_short(tmp_path, keep):
    (tmp_path / "cut").write_bytes((REFERENCE / "xl/checkpoint/word_embedding").read_bytes()[:keep])
    with pytest.raises(UserError, match="cut is not a whole"):
        read_tensor(tmp_path / "cut")


def test_packed_samples_do_not_see_each_other(corpus):
    model, samples = build_network(random_model(corpus.tokenizer, LAYOUT)), samples_of(corpus, LAYOUT, 8)
    alone = torch.cat([logits_of(model, generation_batch([sample])) for sample in samples])
    torch.testing.assert_close(logits_of(model, generation_batch(samples)), alone, rtol=0, atol=2e-5)


def test_recomputation_changes_nothing_and_keeps_less(corpus):
    model, batch = (
        build_network(random_model(corpus.tokenizer, LAYOUT)),
        generation_batch(samples_of(corpus, LAYOUT, 8)),
    )
    results, kept = [], []
    for recompute in False, True:
        for block in model.blocks.values():
            block.recompute = recompute
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            results.append(loss_and_gradients(model, batch, Dropout(0.2, seed=1)))
        kept.append(sum(sizes))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kept[1] < kept[0] / 2
    assert loss_and_gradients(model, batch, Dropout(0.2, seed=2))[0] != results[0][0]


def test_dropout_keeps_the_mean():
    dropout, ones = Dropout(0.1).at("somewhere"), torch.ones(500, 401)
    assert (dropout(ones) == 0).float().mean() == pytest.approx(0.1, abs=0.005)
    assert dropout(ones).mean() == pytest.approx(1, abs=0.005)


class OnlyMeta(TorchDispatchMode):
    """Many operations on `meta` let a CPU tensor pass, so each is watched."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors if x.ndim and x.numel()), operation
        return result


@pytest.mark.parametrize("objective", PLAIN_OBJECTIVES)
@pytest.mark.parametrize(("recompute", "dtype"), [(False, torch.float32), (True, torch.bfloat16)], ids=str)
def test_the_hot_path_has_no_cpu_tensor_and_no_sync(corpus, objective, recompute, dtype):
    """A `meta` tensor has no values, so reading one on the host raises."""
    spec = random_model(
        corpus.tokenizer, LAYOUT, objective, roles=4, architecture="plato" if objective == "plato" else "plato2"
    ).spec
    with torch.device("meta"):
        model = objective_of(spec).network().to(dtype)
    for block in model.blocks.values():
        block.recompute = recompute
    batch = objective_of(spec).batch(sample_set(corpus, LAYOUT, 8)).to(torch.device("meta"))
    with OnlyMeta():
        loss, gradients = loss_and_gradients(model, batch, Dropout(0.1))
    assert loss.is_meta and [g.shape for g in gradients] == [p.shape for p in model.parameters()]


def test_fresh_weights():
    spec = ModelSpec.of(ModelConfig(layers=1, hidden=256, heads=4), LAYOUT, 1000, ObjectiveConfig())
    weights = initial_weights(objective_of(spec).parameter_shapes(), 0.02, 0, torch.device("cpu"))
    for name, shape in objective_of(spec).parameter_shapes().items():
        if len(shape) == 1:
            assert (weights(name) == name.endswith("norm.weight")).all()
    table = weights("tokens.weight")
    assert table.abs().max() <= 0.04 + 1e-7 and table.std() == pytest.approx(0.02 * 0.8796, rel=0.01)
    assert torch.equal(table, weights("tokens.weight"))
    assert not torch.equal(weights("blocks.0.key.weight"), weights("blocks.0.query.weight"))


@pytest.mark.parametrize(
    ("layers", "vocab_size", "pp", "chunks", "counts"),
    [
        (8, 8001, 4, 1, [2, 2, 2, 2]),
        (7, 8001, 3, 1, [2, 2, 3]),
        (7, 100_000, 3, 1, [3, 3, 1]),
        (8, 8001, 2, 2, [2] * 4),
    ],
)
def test_stages_are_balanced_with_the_head_counted(layers, vocab_size, pp, chunks, counts):
    stages = split_layers(ModelSpec.of(ModelConfig(layers, 768, 12), LAYOUT, vocab_size, ObjectiveConfig()), pp, chunks)
    assert [len(stage) for stage in stages] == counts
    assert [layer for stage in stages for layer in stage] == list(range(layers))
