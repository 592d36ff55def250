"""The backbone that wraps transformers' models, against those models untouched."""

import json
from functools import cache

import numpy as np
import pytest
import torch

from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.model.wrapped.paths import paths_of
from megaplato.model.wrapped.quantising import dequantise, has_bitsandbytes, quantise
from megaplato.objectives.building import build_wrapped
from megaplato.parallel.layers import Targets
from megaplato.storage.bases import merged
from megaplato_kernels.attention.packing import Packing
from peft_models import import_peft, random_adapter
from wrapped_models import FAMILIES, save_wrapped, their_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_bitsandbytes = pytest.mark.skipif(not has_bitsandbytes(), reason="bitsandbytes is not installed")
# Two trees, of which one branches twice. The paths have 12 to 100 rows.
FOREST = Packing.of_trees(np.repeat([12, 140, 90, 140, 120, 140], [12, 50, 28, 9, 21, 20]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family, **changed: save_wrapped(family, tmp_path_factory.mktemp("hf"), **changed))


def tokens_and_targets():
    return torch.randint(8, 500, (2, len(FOREST.end)), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def loss_on_trees(model):
    """Every row has a target, which counts once for each path that has the row."""
    tokens, targets = tokens_and_targets()
    paths = [*paths_of(FOREST)]
    positions = torch.zeros_like(tokens)
    for path in paths:
        positions[path] = torch.arange(len(path), device=DEVICE)
    rows, packing = torch.arange(len(tokens), device=DEVICE), FOREST.to(DEVICE)
    states = model.transform(tokens, positions, range(0), PackedMixer(packing, packing, None), rows, NO_DROPOUT)
    read = np.concatenate(paths)
    return -model.log_probabilities(states[read], Targets(targets[read], None, summed=True)) / len(read)


def loss_on_paths(model):
    tokens, targets = tokens_and_targets()
    paths = [*paths_of(FOREST)]
    logits = torch.cat([model.to(DEVICE)(tokens[path][None], use_cache=False).logits[0] for path in paths])
    return torch.nn.functional.cross_entropy(logits, targets[np.concatenate(paths)])


def gradients(model):
    """By the names that are stored."""
    found = {next(iter(tensors)): model.get_parameter(name).grad for name, tensors in model.placements().items()}
    return {name: gradient for name, gradient in found.items() if gradient is not None}


def assert_same_gradients(ours, theirs):
    assert theirs and theirs.keys() <= ours.keys()
    largest = max(each.abs().max() for each in theirs.values())
    for name, gradient in ours.items():
        assert (gradient - theirs.get(name, 0)).abs().max() < 1e-4 * largest, name


def assert_trees_equal_paths(name, *, takes_trees=True, recomputes=False):
    ours, theirs = build_wrapped(open_hugging_face(str(name)), DEVICE, torch.float32), their_model(name)
    assert ours.takes_trees == takes_trees
    ours.recompute(range(ours.spec.layers if recomputes else 0))
    loss, expected = loss_on_trees(ours), loss_on_paths(theirs)
    (loss + expected).backward()
    assert abs(loss.item() - expected.item()) < 1e-4
    assert_same_gradients(gradients(ours), {name: each.grad for name, each in theirs.named_parameters()})


@pytest.mark.parametrize("family", FAMILIES)
def test_trees_give_the_loss_and_gradients_of_their_paths(saved, family):
    assert_trees_equal_paths(saved(family), takes_trees=family != "mamba2")


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "gpt-oss", "mamba2"])
def test_recomputed_layers_give_the_same(saved, family):
    assert_trees_equal_paths(saved(family), takes_trees=family != "mamba2", recomputes=True)


@pytest.mark.hub
def test_the_real_granite_takes_trees():
    assert_trees_equal_paths("ibm-granite/granite-4.0-350m")


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_a_multimodal_model_gives_its_text_part(saved, family):
    folder = saved(family, multimodal=True)
    ours = build_wrapped(open_hugging_face(str(folder)), DEVICE, torch.float32)
    assert ours.takes_trees and not any("vis" in name for name in ours.placements())
    assert abs(loss_on_trees(ours).item() - loss_on_paths(their_model(folder)).item()) < 1e-4


def test_a_llama_that_our_layers_cannot_compute_is_wrapped(saved):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
    assert_trees_equal_paths(save_wrapped("llama", saved("mistral").with_name("yarn"), rope_parameters=rope))


def test_a_head_that_is_no_plain_product_takes_the_fall_back(saved, monkeypatch, caplog):
    from transformers import MistralForCausalLM

    forward = MistralForCausalLM.forward

    def warmer(*arguments, **keywords):
        outputs = forward(*arguments, **keywords)
        outputs.logits = outputs.logits / 1.01
        return outputs

    monkeypatch.setattr(MistralForCausalLM, "forward", warmer)
    assert_trees_equal_paths(saved("mistral"), takes_trees=False)


def test_a_window_that_only_a_mask_applies_takes_the_fall_back(saved, monkeypatch):
    """The window is longer than the trial's paths, and shorter than ours."""
    from megaplato.model.wrapped import patching

    attention = patching._attention
    monkeypatch.setattr(patching, "_attention", lambda *each, sliding_window, **rest: attention(*each, **rest))
    assert_trees_equal_paths(saved("mistral", sliding_window=30), takes_trees=False)


def test_a_model_with_positions_of_its_own_takes_the_fall_back(saved):
    """Bloom's positions are biases in its own mask."""
    assert_trees_equal_paths(saved("bloom"), takes_trees=False)


@pytest.mark.parametrize("noise", [{"attention_dropout": 0.5}, {"router_jitter_noise": 0.5, "num_local_experts": 4}])
def test_nothing_is_drawn_from_the_global_generator(saved, noise):
    assert_trees_equal_paths(saved("phimoe", **noise))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_routers_bias_stays_in_float32(saved, rank):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    stored = open_hugging_face(str(folder := saved("glm4_moe", **experts)), lora=LoraConfig(rank))
    ours = build_wrapped(stored, DEVICE, torch.bfloat16)
    routers = (each.model.layers[1].mlp.gate for each in (ours.network, their_model(folder, torch.bfloat16).to(DEVICE)))
    torch.testing.assert_close(*(each.e_score_correction_bias for each in routers), rtol=0, atol=0)
    assert loss_on_trees(ours).isfinite()


@pytest.mark.parametrize(("family", "is_plain"), [("mistral", True), ("gpt-oss", True), ("gemma3", False)])
def test_only_a_plain_rms_norm_is_replaced(saved, family, is_plain):
    """Gemma's adds 1 to its weight."""
    model = build_wrapped(open_hugging_face(str(saved(family))), DEVICE, torch.float32)
    assert ("forward" in vars(model.block(0).input_layernorm)) == is_plain


def test_a_model_that_sees_ahead_is_refused(saved):
    stored = open_hugging_face(str(saved("gemma3", use_bidirectional_attention=True)))
    with pytest.raises(UserError, match="attend to those after them"):
        build_wrapped(stored, DEVICE, torch.float32)


def test_no_code_that_a_config_names_is_kept(saved, tmp_path):
    folder = save_wrapped("mistral", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "attn_implementation": "someone/kernels"}
    (folder / "config.json").write_text(json.dumps(config | code | {"_name_or_path": "/home/ann"}))
    assert json.loads(open_hugging_face(str(folder)).spec.wrapped.config) == config
    (folder / "config.json").write_text(json.dumps(config | code | {"model_type": "own"}))
    with pytest.raises(UserError, match="own code is never run"):
        open_hugging_face(str(folder))


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "phi3", "gpt2", "mamba2"])
def test_an_adapter_on_trees_equals_peft_on_paths(saved, family):
    peft = import_peft()
    stored = random_adapter(saved(family))
    ours = build_wrapped(stored, DEVICE, torch.float32)
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=list(ours.structure.adapted), fan_in_fan_out=family == "gpt2"
    )
    theirs = peft.inject_adapter_in_model(config, their_model(saved(family)))
    trained = {name.replace(".default", ""): each for name, each in theirs.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        parameter.data.copy_(stored.read(name))
    loss, expected = loss_on_trees(ours), loss_on_paths(theirs)
    (loss + expected).backward()
    assert abs(loss.item() - expected.item()) < 1e-4
    assert_same_gradients(gradients(ours), {name: each.grad for name, each in trained.items()})
    assert sum(each.numel() for each in ours.parameters()) == sum(each.numel() for each in trained.values())


@pytest.mark.parametrize("base", ["bf16", *(pytest.param(each, marks=needs_bitsandbytes) for each in ("int8", "nf4"))])
@pytest.mark.parametrize("family", ["qwen3-moe", "gpt2", "mamba"])
def test_a_merged_model_is_the_one_that_was_trained(saved, family, base):
    stored = random_adapter(saved(family), base=base)
    losses = [loss_on_trees(build_wrapped(each, DEVICE, torch.float32)).item() for each in (stored, merged(stored))]
    assert abs(losses[0] - losses[1]) < 1e-4


@needs_bitsandbytes
@pytest.mark.parametrize(("kind", "least", "most"), [("int8", 0.002, 0.008), ("nf4", 0.05, 0.1)])
@pytest.mark.parametrize("shape", [(576, 576), (3, 7, 11)])
def test_a_quantised_matrix_errs_as_its_bits_allow(kind, least, most, shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    found = dequantise(*quantise(matrix, kind, DEVICE), kind, shape).cpu()
    assert least < (found - matrix).norm() / matrix.norm() < most
    assert not dequantise(*quantise(0 * matrix, kind, DEVICE), kind, shape).any()


@needs_bitsandbytes
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_each_number_gets_the_nearest_level_on_any_device(kind):
    matrix = torch.randn(8192, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    here, on_cpu = (
        dequantise(*quantise(matrix, kind, device), kind, matrix.shape).cpu()
        for device in (DEVICE, torch.device("cpu"))
    )
    assert torch.equal(here, on_cpu)
    if kind == "int8":
        codes, scales = quantise(matrix, kind, DEVICE)
        exact = 128 + 127 * matrix.double() / scales.cpu()[:, None]
        assert (codes.cpu().view(exact.shape) - exact).abs().max() < 0.5001
