"""Random adapters, ours and PEFT's, and the comparison of a stored model with one of transformers'."""

import json
from dataclasses import replace

import torch

from megaplato.config import LoraConfig
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.model.wrapped.quantising import bitsandbytes, has_bitsandbytes
from megaplato.objectives.building import build_network
from megaplato_kernels.attention.packing import Packing

TOKENS = torch.randint(8, 500, (20,), generator=torch.Generator().manual_seed(0))  # more than a window


def update(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def import_peft():
    """Left to PEFT, bitsandbytes would ask the hub for a kernel."""
    if has_bitsandbytes():
        bitsandbytes()
    import peft

    return peft


def save_adapter(base, folder, **settings):
    """Returns PEFT's model."""
    peft = import_peft()
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    torch.manual_seed(1)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def random_adapter(name, size=0.1, base="bf16", template=None):
    fresh = open_hugging_face(str(name), template=template, lora=LoraConfig(rank=4, alpha=6.0, base=base))
    torch.manual_seed(1)
    return replace(fresh, weights={name: size * torch.randn(shape) for name, shape in fresh.shapes.items()}.get)


@torch.no_grad()
def our_logits(stored):
    model, rows = build_network(stored), torch.arange(len(TOKENS))
    packing = Packing.of_trees(torch.full_like(rows, len(rows)).numpy())
    return model.logits(model.transform(TOKENS, rows, range(0), PackedMixer(packing, packing, None), rows, NO_DROPOUT))


@torch.no_grad()
def assert_scores_alike(stored, *theirs):
    ours = our_logits(stored).log_softmax(1)
    for model in theirs:
        logits = model(input_ids=TOKENS[None], use_cache=False).logits[0]
        assert (ours - logits.log_softmax(1)).abs().max() < 1e-4 * max(1, logits.abs().max())
