"""The choice between all weights and LoRA, in `finetune` and `plan --from`, and the estimates that it rests on."""

import gc
import json
import os
import re
import shutil
from dataclasses import replace

import pytest
import torch

from jobs import finished
from megaplato.config import GB, Config, LoraConfig, ParallelConfig, SampleLayout, StepShape
from megaplato.errors import UserError
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.interop.outline import outline_of
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.model.spec import WrappedConfig
from megaplato.model.wrapped.network import WrappedTransformer
from megaplato.objectives.building import build_wrapped
from megaplato.planner import layouts
from megaplato.planner.gpus import GPUS, known_gpu
from megaplato.planner.layouts import Planner
from megaplato.planner.speed import Cluster
from megaplato.planner.workload import Workload
from megaplato.planner.wrapped_memory import _token_bytes
from megaplato.storage.locate import open_model
from megaplato.training.finetuning import measuring
from megaplato.training.finetuning.preview import open_start
from megaplato_kernels.attention.packing import Packing
from probes import after
from wrapped_models import save_wrapped

QWEN3_14B = {
    **{"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40},
    **{"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936},
    **{"max_position_embeddings": 40960, "tie_word_embeddings": False, "torch_dtype": "bfloat16"},
}
WIDE = QWEN3_14B | {"num_hidden_layers": 8, "intermediate_size": 2**16, "vocab_size": 512}  # 8B, and quick to count


def config_alone(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def plan(command, tmp_path):
    def plan(*options, config=WIDE):
        folder = config_alone(tmp_path / str(len([*tmp_path.iterdir()])), config)
        code, output, errors = command("plan", "--from", folder, "--json", *options)
        assert code == 0, errors
        return json.loads(output)

    return plan


@pytest.mark.parallel
def test_14b_fits_a_4090_on_a_4_bit_base(plan):
    found = plan("--gpu", "4090", config=QWEN3_14B)
    assert [each["fits"] for each in found["methods"]] == [False, False, False, True]
    assert found["chosen"]["keys"] == "lora.rank=16 lora.base=nf4" and found["chosen"]["longest_context"] >= 4096


def test_the_first_method_that_fits_is_chosen_and_given_keys_prevail(plan):
    methods = plan()["methods"]
    assert [each["lora"]["base"] for each in methods] == [None, "bf16", "int8", "nf4"]
    for method in methods:
        found = plan("--gpu-memory", (method["least_memory_gb"] + 0.01) / layouts.USABLE)
        assert found["chosen"]["keys"] == method["keys"] and found["context"] == 2048
    assert plan("--gpu-memory", 999, "lora.rank=8")["chosen"]["keys"] == "lora.rank=8 lora.base=bf16"
    assert plan("--gpu-memory", 999, "lora.base=int8")["chosen"]["keys"] == "lora.rank=16 lora.base=int8"
    assert [each["name"] for each in plan("--gpus", 2, "parallel.tp=2")["methods"]] == ["all weights"]


def test_when_nothing_fits_the_remedies_do(plan):
    found = plan("--gpu", "4090", "lora.rank=0")
    assert found["chosen"] is None
    keys, ranks = re.search(r"or (lora\.rank=\d+ lora\.base=\w+).* or (\d+) ranks", found["verdict"]).groups()
    assert plan("--gpu", "4090", *keys.split())["chosen"]["fits"]
    assert plan("--gpu", "4090", "lora.rank=0", "--gpus", ranks)["chosen"]["fits"]
    memory = re.search(r"a device with ([\d.]+) GB free", plan("--gpu-memory", 4)["verdict"])[1]
    assert plan("--gpu-memory", memory)["chosen"]["fits"]


def test_cards_are_known_by_the_names_that_torch_gives():
    names = {"NVIDIA GeForce RTX 4060 Ti": "4060 Ti", "NVIDIA GeForce RTX 4060": "4060", "Tesla T4": "T4"}
    names |= {"NVIDIA A10G": "A10G", "NVIDIA A10": "A10", "NVIDIA A100-PCIE-40GB": "A100", "rtx4090": "4090"}
    assert {name: known_gpu(name).name for name in names} == names
    assert GPUS["T4"].dtype_for("auto") == torch.float16
    with pytest.raises(UserError, match="no bf16"):
        GPUS["T4"].dtype_for("bf16")


def test_a_job_plans_for_the_free_part_of_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5 * GB, 24 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: GB)
    assert layouts.device_memory(torch.device("cuda")) == 6 * GB


def work_for(spec, dtype=torch.float32, rows=256, **parallel):
    config = Config(parallel=ParallelConfig(**parallel))
    config.step_shape = StepShape(rows, 0, 1)
    return Workload(config, replace(spec, sample_layout=SampleLayout(style="thread", labels="roles")), dtype, "cpu")


def test_a_wrapped_models_layouts_keep_its_rules(tmp_path):
    spec = outline_of(str(save_wrapped("qwen3-moe", tmp_path, torch.bfloat16))).spec(wrapped=True)

    def layout(spec, dtype=torch.bfloat16, **parallel):
        return Planner(work_for(spec, dtype, **parallel), Cluster(GPUS["H100"], 4), 4, 99 * GB).configured().layout

    with pytest.raises(UserError, match=r"neither tensor nor pipeline.*parallel\.pp=2"):
        layout(spec, pp=2)
    work = work_for(spec, tp=None, pp=None)
    found = Planner(work, Cluster(GPUS["H100"], 4), 4, 99 * GB).candidates(work.config.parallel)
    assert {(each.layout.tp, each.layout.pp) for each in found} == {(1, 1)}
    assert not layout(spec, shard=4).held
    assert layout(replace(spec, wrapped=WrappedConfig(spec.wrapped.config, takes_trees=False)), shard=4).held

    plain, quantised = (spec.with_lora(LoraConfig(base=base)) for base in ("bf16", "nf4"))
    assert layout(spec, zero=1).recomputed == layout(plain, zero=1).recomputed == 0
    kept_otherwise = layout(spec), layout(plain), layout(quantised, zero=1), layout(plain, torch.float32, zero=1)
    assert [each.recomputed for each in kept_otherwise] == [spec.layers] * 4


@pytest.mark.parametrize("family", ["gemma3", "qwen3.5"])
def test_the_count_on_the_meta_device_is_what_a_real_pass_keeps(family, tmp_path):
    stored = open_hugging_face(str(save_wrapped(family, tmp_path)), lora=LoraConfig(rank=4))
    model, rows = build_wrapped(stored, torch.device("cpu"), torch.float32), 256
    saved, tokens, packing = {}, torch.arange(rows), Packing.of([rows // 4] * 4, [0] * 4)

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda _: tokens):
        model.transform(tokens, tokens, range(2), PackedMixer(packing, packing, "cpu"), tokens, NO_DROPOUT)
    work = work_for(stored.spec, rows=rows // 2)  # a sample is taken to be half the longest
    planned = rows * sum(_token_bytes(work, each, rows) for each in work.saved_activations)
    assert planned == pytest.approx(sum(each.nbytes() for each in saved.values()), rel=0.1)


def test_inspect_needs_no_weights(chat_model, tmp_path):
    for source in chat_model("qwen2")[0], save_wrapped("gemma3", tmp_path / "gemma3"):
        bare = shutil.copytree(source, tmp_path / f"bare-{source.name}", ignore=shutil.ignore_patterns("*.safetensors"))
        assert open_start(str(bare), None).spec == open_hugging_face(str(source)).spec


def with_4_gb(monkeypatch, rank):
    monkeypatch.setattr(layouts, "device_memory", lambda *_: 4 * GB)


@pytest.mark.parallel
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_asked_for(start, tmp_path):
    output = finished(start(tmp_path / "run", source=config_alone(tmp_path / "model", WIDE), patch=with_4_gb), 1)
    assert "This model does not fit. With lora.rank=16 lora.base=nf4" in output and "Importing" not in output


def count_networks(monkeypatch, rank):
    def tell(*_):
        gc.collect()
        os.write(1, f"networks: {sum(type(each) is WrappedTransformer for each in gc.get_objects())}\n".encode())

    after(monkeypatch, measuring, "build_wrapped", tell)


@pytest.mark.parallel
def test_an_adapter_is_trained_and_resumed_on_a_base_that_is_not_copied(start, tmp_path):
    base, run = save_wrapped("qwen3-moe", tmp_path / "base"), tmp_path / "run"
    output = finished(start(run, "lora.base=nf4", "train.steps=1", source=base, patch=count_networks))
    assert "adapters of rank 16 on a frozen nf4 base" in output and "The experts stay frozen." in output
    assert "--format peft" in output and output.count("networks: 1\n") == 2, "the report holds one at a time"
    assert all(".lora_" in name for name in open_model(run / "start").shapes)

    moved, other = base.rename(tmp_path / "moved"), save_wrapped("qwen3-moe", tmp_path / "other", torch.bfloat16)
    assert "did not start from" in finished(start(run, "train.steps=2", source=other), 1)
    output = finished(start(run, "train.steps=2", source=moved))
    assert "Resuming after step 1" in output and "lora." not in output and open_model(run).base.place == str(moved)

    output = finished(start(tmp_path / "next", "train.steps=1", source=run))
    assert "Training the adapter further" in output and "on a frozen nf4 base, on cpu" in output
