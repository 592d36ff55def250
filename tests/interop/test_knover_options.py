"""Each model that Knover released is imported with the run options of its own conf files."""

import json

import pytest

from fixtures import REFERENCE, TOKENIZER, reference_json
from megaplato.config import ModelConfig, ObjectiveConfig, SampleLayout
from megaplato.interop.knover import knover_name, open_knover
from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of

KEYS = "num_hidden_layers hidden_size num_attention_heads max_position_embeddings type_vocab_size vocab_size"
# From the configs in Knover's projects/ folder, in the order of KEYS.
SIZES = {
    "24L": (24, 1024, 16, 256, 2, 8001),
    "32L": (32, 2048, 32, 256, 2, 8001),
    "11B": (72, 3072, 32, 1024, 3, 8001),
    "DSTC9's 32L": (32, 2048, 32, 512, 3, 8100),
}


@pytest.fixture
def released(tmp_path):
    """Makes the checkpoint, config, spm.model and vocab.txt of a model at its full size. The tensor files are empty."""

    def make(name, objective="latent", roles=0):
        config = reference_json("latent/config.json") | dict(zip(KEYS.split(), SIZES[name], strict=True))
        (tmp_path / "config.json").write_text(json.dumps(config | {"role_type_size": roles}))

        vocab = (REFERENCE / "vocab.txt").read_text("utf-8").splitlines()
        vocab += [f"[unused{id_}]\t{id_}" for id_ in range(TOKENIZER.size, config["vocab_size"])]
        (tmp_path / "vocab.txt").write_text("\n".join(vocab), "utf-8")

        size = ModelConfig(layers=config["num_hidden_layers"], roles=roles)
        spec = ModelSpec.of(size, SampleLayout(), config["vocab_size"], ObjectiveConfig(objective))
        (tmp_path / "checkpoint").mkdir()
        for parameter in objective_of(spec).parameter_shapes():
            (tmp_path / "checkpoint" / knover_name(parameter)).touch()
        return tmp_path / "checkpoint", tmp_path / "config.json", REFERENCE / "spm.model", tmp_path / "vocab.txt"

    return make


def lowers_case(model):
    return model.tokenizer.encode(["RED Salt"]) == model.tokenizer.encode(["red salt"])


@pytest.mark.parametrize(
    ("name", "objective", "roles", "is_lower_case", "position_style", "max_context"),
    [
        ("24L", "latent", 0, False, "continuous", 128),
        ("24L", "coherence", 0, False, "continuous", 128),
        ("32L", "latent", 0, True, "continuous", 128),
        ("32L", "coherence", 0, True, "continuous", 128),
        ("11B", "generation", 128, False, "relative", 896),
    ],
)
def test_a_released_model_gets_its_own_options(
    released, name, objective, roles, is_lower_case, position_style, max_context
):
    model = open_knover(*released(name, objective, roles), {}, None)
    assert lowers_case(model) == is_lower_case
    assert model.spec.roles == roles
    assert model.spec.sample_layout == SampleLayout(max_context=max_context, position_style=position_style)


def test_another_model_of_32_layers_keeps_its_capitals(released):
    assert not lowers_case(open_knover(*released("DSTC9's 32L", "generation"), {}, None))


@pytest.mark.parametrize(
    ("name", "preset", "given", "is_lower_case"),
    [
        ("32L", "plato2", {}, False),
        ("32L", None, {"do_lower_case": "false"}, False),
        ("24L", "plato2-32l", {}, True),
        ("24L", "plato2", {"do_lower_case": "true"}, True),
    ],
)
def test_the_users_preset_and_options_prevail(released, name, preset, given, is_lower_case):
    assert lowers_case(open_knover(*released(name), given, preset)) == is_lower_case


def test_the_choice_of_options_is_logged(released, command, tmp_path):
    checkpoint, config, spm, vocab = released("32L")
    arguments = "import", "knover", checkpoint, "--config", config, "--spm", spm, "--vocab", vocab
    arguments += "--out", tmp_path / "model"

    log = command(*arguments, "--option=max_src_len=100")[2]
    assert "preset plato2-32l, because the config has the sizes of the released 32L" in log
    assert "do_lower_case=true" in log and "max_src_len=100" in log and "warning" not in log

    log = command(*arguments, "--preset=plato2")[2]
    assert "warning: " in log and "--preset plato2-32l" in log
