"""The files of a small BERT and GPT-2, saved the old way: with no model.safetensors and no tokenizer.json."""

import io
import json

import torch


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _files_of(model):
    return {"config.json": model.config.to_json_string().encode(), "pytorch_model.bin": pickled(model.state_dict())}


def bert_files():
    from transformers import BertConfig, BertForPreTraining

    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "[PAD]", "soup", "salt", "red"]
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    model = BertForPreTraining(BertConfig(vocab_size=len(pieces), **shape))
    return _files_of(model) | {"vocab.txt": "\n".join(pieces).encode()}


def gpt2_files():
    from transformers import GPT2Config, GPT2LMHeadModel

    pieces = ["<|endoftext|>", "ÿ", *"REDred"]
    shape = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(pieces), bos_token_id=0, eos_token_id=0, **shape))
    vocab = json.dumps({piece: id_ for id_, piece in enumerate(pieces)})
    return _files_of(model) | {"vocab.json": vocab.encode(), "merges.txt": b"#version: 0.2\n"}


FILES_OF = {"bert": bert_files, "gpt2": gpt2_files}
