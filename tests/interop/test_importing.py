import json
import shutil

import pytest
import tokenizers
import torch

from fixtures import REFERENCE, knover_model
from jobs import Job
from megaplato.data.batch import Pass
from megaplato.data.sample import Sample
from megaplato.model.dropout import NO_DROPOUT
from megaplato.model.mixer import PackedMixer
from megaplato.objectives.building import build_network
from megaplato.storage.model_folder import read_model, write_model
from megaplato.text.tokenizers.hugging_face import BertTokenizer
from megaplato.text.tokenizers.knover import KnoverTokenizer


@pytest.fixture
def import_knover(command, tmp_path):
    def run(checkpoint, config, *options):
        files = (
            "--config",
            REFERENCE / config / "config.json",
            "--spm",
            REFERENCE / "spm.model",
            "--vocab",
            REFERENCE / "vocab.txt",
        )
        options = (f"--option={option}" for option in ("max_src_len=48", "max_tgt_len=24", *options))
        return command("import", "knover", checkpoint, *files, *options, "--out", tmp_path / "model")

    return run


@pytest.mark.parametrize(
    ("checkpoint", "objective", "tolerance"),
    [
        ("stage1/checkpoint", "generation", 0),
        ("latent/checkpoint", "latent", 0),
        ("nsp/checkpoint", "coherence", 0),
        ("xl/checkpoint", "generation", 0),
        ("xl/checkpoint-mp2", "generation", 0),
        ("xl/checkpoint-fp16", "generation", 1e-3),
    ],
)
def test_every_kind_of_knover_checkpoint(import_knover, tmp_path, checkpoint, objective, tolerance):
    name = checkpoint.partition("/")[0]
    assert import_knover(REFERENCE / checkpoint, name)[0] == 0
    model = read_model(tmp_path / "model")
    assert model.spec.objective.name == objective
    assert (model.spec.sample_layout.position_style, model.spec.roles) == (
        ("relative", 8) if name == "xl" else ("continuous", 0)
    )
    expected = build_network(knover_model(name)).state_dict()
    torch.testing.assert_close(build_network(model).state_dict(), expected, rtol=tolerance, atol=tolerance / 1000)


def test_a_wrong_tensor_is_named_and_leftovers_are_ignored(import_knover, tmp_path):
    folder = shutil.copytree(REFERENCE / "latent/checkpoint", tmp_path / "checkpoint")
    for leftover in (
        "word_embedding_moment1_0",
        "learning_rate_0",
        "@LR_DECAY_COUNTER@",
        "num_good_steps_0",
        "__model__",
    ):
        (folder / leftover).touch()
    assert import_knover(folder, "latent")[0] == 0
    shutil.copy(folder / "sent_embedding", folder / "pos_embedding")
    assert "pos_embedding is (2, 32)" in import_knover(folder, "latent")[2]
    (folder / "bow_out_fc.b_0").rename(folder / "stray")
    assert "lacks bow_out_fc.b_0, and has no place for stray" in import_knover(folder, "latent")[2]


@pytest.mark.parametrize(
    ("config", "option", "complaint"),
    [
        ("stage1", "use_role=false", "has no latent_type_size"),
        ("latent", "max_src_len=128", "only 128 positions"),
        ("latent", "position_style=odd", "one of: continuous, relative"),
        ("latent", "topk=3", "topk is no option"),
        ("latent", "use_role", "NAME=VALUE"),
    ],
)
def test_a_wrong_option_is_named(import_knover, config, option, complaint):
    code, _, errors = import_knover(REFERENCE / "latent/checkpoint", config, option)
    assert code == 1 and complaint in errors


def test_a_generator_and_its_evaluator_are_imported_in_either_order(import_knover, tmp_path):
    write_model(knover_model("nsp"), tmp_path / "model/evaluator")
    for _ in range(2):
        assert import_knover(REFERENCE / "latent/checkpoint", "latent")[0] == 0
        assert build_network(read_model(tmp_path / "model/evaluator")).spec.objective.name == "coherence"


def test_weights_that_are_only_a_pointer(command, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "pytorch_model.bin").write_text("version 1\noid sha256:0\nsize 1\n")
    assert "LFS pointer" in command("import", "hf", tmp_path, "--out", tmp_path / "model")[2]


def test_knovers_specials_are_single_tokens():
    plain, special = (
        KnoverTokenizer.from_files(REFERENCE / "spm.model", REFERENCE / "vocab.txt", False, s) for s in ([], ["[MASK]"])
    )
    assert special.encode(["red[MASK] salt"]) == [[48, 160, 50]] != plain.encode(["red[MASK] salt"])


def test_chinese_from_bert_has_no_spaces():
    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "[PAD]", "你", "好", "，", "ok", "go", "!"]
    description = tokenizers.BertWordPieceTokenizer({piece: i for i, piece in enumerate(pieces)}).to_str()
    tokenizer = BertTokenizer.from_json(description)
    assert tokenizer.decode(tokenizer.encode(["你好，ok go 好!"])[0]) == "你好，ok go好!"


def test_berts_next_sentence_head_becomes_the_evaluator(command, tmp_path):
    from transformers import BertConfig, BertForMaskedLM, BertForPreTraining

    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "[PAD]", "[unused0]", "[unused1]", "soup", "salt", "red"]
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = BertConfig(vocab_size=len(pieces), initializer_range=0.2, **shape)
    torch.manual_seed(0)
    bert = BertForPreTraining(config).eval()
    for name, model in ("whole", bert), ("headless", BertForMaskedLM(config)):
        model.save_pretrained(tmp_path / name)
        (tmp_path / name / "vocab.txt").write_text("\n".join(pieces))
    out = "--evaluator", "--out", tmp_path / "model"
    assert "no next-sentence head" in command("import", "hf", tmp_path / "headless", *out)[2]
    assert command("import", "hf", tmp_path / "whole", *out)[0] == 0

    (tmp_path / "pair").write_text("context,response\nred soup,salt\n")
    scores = command("score", tmp_path / "model", tmp_path / "pair", "--device", "cpu", "--dtype", "fp32")[1]
    ours = json.loads(scores)["coherence"]
    ids, types = torch.tensor([[1, 9, 7, 2, 1, 8, 2]]), torch.tensor([[0, 0, 0, 0, 1, 1, 1]])
    is_next, _ = bert(ids, token_type_ids=types).seq_relationship_logits[0].softmax(0).tolist()
    assert ours == pytest.approx(is_next, abs=1e-5) and abs(is_next - 0.5) > 0.01


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-bert/bert-base-uncased"])
def test_hugging_face_models_equal_transformers_and_fine_tune(command, tmp_path, name):
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

    assert command("import", "hf", name, "--out", tmp_path / "model")[0] == 0
    stored, is_bert, text = read_model(tmp_path / "model"), "bert-base" in name, "Is the ferry late? Café, 你好 🙂"
    (ids,) = stored.tokenizer.encode([text])
    assert ids == AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False).input_ids
    special = {
        stored.tokenizer.opening,
        stored.tokenizer.closing,
        stored.tokenizer.mask,
        *stored.tokenizer.plato_delimiters,
    }
    assert not special & {*stored.tokenizer.encode(["[SEP] [MASK] [unused1] <|endoftext|> ÿ"])[0]}

    model, zeros, rows = build_network(stored), [0] * len(ids), range(len(ids))
    part = Pass.of([Sample(ids, zeros, [*rows], zeros, zeros, 0)], [rows], full=is_bert, summarised=False)
    with torch.no_grad():
        x, layers = model.embed(part.ids, NO_DROPOUT), range(model.spec.layers)
        mixer = PackedMixer(part.packing, part.output_packing, None)
        ours = model.logits(model.transform(x, part.positions, layers, mixer, part.output_tokens, NO_DROPOUT))
        theirs = (
            (AutoModelForMaskedLM if is_bert else AutoModelForCausalLM)
            .from_pretrained(name)(torch.tensor([ids]))
            .logits[0]
        )
    difference = float((ours - theirs).abs().max() / theirs.abs().max())
    assert difference < 1e-4

    file = REFERENCE / "stage1/input.tsv"
    assert (
        command("prepare", file, "--valid", file, "--tokenizer", tmp_path / "model", "--out", tmp_path / "corpus")[0]
        == 0
    )
    places = f"init.path={tmp_path / 'model'}", f"data.path={tmp_path / 'corpus'}", f"run.dir={tmp_path / 'run'}"
    settings = "train.steps=3", "train.batch_tokens=256", "train.warmup=0", "train.lr=3e-5", "model.dropout=0"
    job = Job(["train", "+experiment=finetune", *places, *settings, "log.every=1", "wandb.mode=disabled"])
    assert job.wait() == [0] and "Fresh: nothing" in job.output, job.output
    losses = [json.loads(line)["train/loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    print(difference, losses)
    assert losses[2] < losses[0]
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "t5"}, "type t5"),
        ({"model_type": "bert", "hidden_act": "relu"}, "hidden_act=relu"),
        ({"model_type": "gpt2"}, "has neither"),
    ],
)
def test_a_model_that_cannot_be_imported(command, tmp_path, config, complaint):
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, _, errors = command("import", "hf", tmp_path, "--out", tmp_path / "model")
    assert code == 1 and complaint in errors
