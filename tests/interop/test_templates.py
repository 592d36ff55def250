"""Which chat template and tokenizer an import gets, against transformers."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from gguf_models import CALLS, DIALOGUES_WITH_TOOLS, TEXTS, TOOLS, save_sentencepiece_model
from runners import our_prompt

from chat_models import MESSAGES, TEMPLATES, logit_difference, with_layout
from fixtures import ROOT
from megaplato.errors import UserError
from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.model_folder import read_model, write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.text.templates.writing import from_parts
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.training.finetuning.importing import _is_import_of, starting_model
from trl_templates import jinja_of


@pytest.fixture
def source(chat_model, tmp_path):
    folder = shutil.copytree(chat_model("qwen2")[0], tmp_path / "source")
    update(folder / "config.json", max_position_embeddings=2048)
    return folder


def update(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def their_prompts(folder, dialogues, tools=None):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [tokenizer.apply_chat_template(each, tools, add_generation_prompt=True)["input_ids"] for each in dialogues]


@pytest.mark.parametrize(
    ("template", "legacy", "as_json", "end"),
    [
        ("mistral", True, False, "</s>"),
        ("mistral", False, True, "</s>"),
        ("gemma", True, True, "<end_of_turn>"),
        ("phi3", False, False, "<|end|>"),
    ],
)
def test_a_sentencepiece_model_has_transformers_ids_and_logits(tmp_path, template, legacy, as_json, end):
    """The export takes a system prompt too, though Gemma's template does not."""
    folder = save_sentencepiece_model(tmp_path / "source", template, legacy, as_json)
    model = open_hugging_face(str(folder))
    dialogues = [MESSAGES[1:], *([{"role": "user", "content": text}] for text in [*TEXTS, " Hi "])]
    assert [our_prompt(model, each) for each in dialogues] == their_prompts(folder, dialogues)
    assert [*map(model.tokenizer.token, model.tokenizer.ends)] == [*dict.fromkeys([end, "</s>"])]
    assert logit_difference(model, folder) < 1e-4
    export_model(model, tmp_path / "hf", "hf", None, None)
    dialogues.append(MESSAGES)
    assert [our_prompt(model, each) for each in dialogues] == their_prompts(tmp_path / "hf", dialogues)


def test_a_reply_ends_at_the_token_that_the_makers_stop_at(source):
    (source / "chat_template.jinja").write_text(TEMPLATES["qwen2"].replace("<|im_end|>", "<|eot|><|im_end|>"))
    update(source / "generation_config.json", eos_token_id=[0, 6])
    assert open_hugging_face(str(source)).tokenizer.ends == [6, 0]


def test_a_models_own_code_is_not_run(source):
    (source / "mine.py").write_text("raise SystemExit")
    update(source / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "mine.Mine"]})
    assert open_hugging_face(str(source)).tokenizer.size == 501


@pytest.mark.parametrize("in_files", [True, False])
def test_tools_choose_the_template_that_is_named_for_them(source, in_files):
    if in_files:
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates/tool_use.jinja").write_text(jinja_of("qwen2_5"))
    else:
        (source / "chat_template.jinja").unlink()
        named = {"tool_use": jinja_of("qwen2_5"), "default": "\n" + TEMPLATES["qwen2"] + "\n \n"}
        listed = [{"name": name, "template": jinja} for name, jinja in named.items()]
        update(source / "tokenizer_config.json", chat_template=listed)
    model = open_hugging_face(str(source))
    assert [our_prompt(model, MESSAGES[1:])] == their_prompts(source, [MESSAGES[1:]])
    ours = [our_prompt(model, each, tools=TOOLS) for each in DIALOGUES_WITH_TOOLS]
    assert ours == their_prompts(source, DIALOGUES_WITH_TOOLS, TOOLS)


@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_our_templates_take_tools_and_transformers_parses_their_calls(source, command, tmp_path, template):
    from transformers import AutoTokenizer

    update(source / "tokenizer_config.json", response_template={"fields": {"stale": {}}})
    code, _, errors = command("import", "hf", source, "--template", template, "--out", tmp_path / "model")
    assert code == 0 and "a context of 2,048 tokens" in " ".join(errors.split())
    model = read_model(tmp_path / "model")
    assert b"stale" not in model.tokenizer.files["tokenizer_config.json"]
    export_model(model, tmp_path / "hf", "hf", None, None)
    ours = [our_prompt(model, each, tools=TOOLS) for each in DIALOGUES_WITH_TOOLS]
    assert ours == their_prompts(tmp_path / "hf", DIALOGUES_WITH_TOOLS, TOOLS)

    calling = [MESSAGES[1], {"role": "assistant", "content": "One moment.", "tool_calls": CALLS}]
    prompt, reply = model.tokenizer.template.exchange(calling, tuple(map(json.dumps, TOOLS)))
    parsed = AutoTokenizer.from_pretrained(tmp_path / "hf").parse_response(reply.tolist(), prefix=prompt.tolist())
    assert parsed["content"] == "One moment."
    assert [call["function"] for call in parsed["tool_calls"]] == [call["function"] for call in CALLS]
    generation = json.loads((tmp_path / "hf/generation_config.json").read_text())
    assert generation["max_length"] == 2048 and "max_new_tokens" not in generation
    assert generation["eos_token_id"] == {"chatml": [2, 0], "plain": 0}[template]


def test_a_model_with_no_template_gets_the_chatml_of_release_232cdf5(source):
    """So a run that it began is recognised. A template that has changed since is not."""
    own = open_hugging_face(str(source))
    (source / "chat_template.jinja").unlink()
    model = open_hugging_face(str(source))
    stored = read_model(ROOT / "tests/stored/2/chat-model").tokenizer.files
    parts = json.loads(stored["settings.json"])["template"] | {"before_reply": ""}
    old = replace(model, tokenizer=ChatTokenizer(stored | {"chat_template.jinja": from_parts(parts).encode()}))
    assert model.tokenizer.template.holds_tools
    assert _is_import_of(old, model, compares_templates=True) and not _is_import_of(old, own, compares_templates=True)


def test_a_run_keeps_its_template_and_refuses_another(source, tmp_path):
    run = RunFolder(tmp_path / "run")
    start = starting_model(str(source), "chatml", run, None)
    write_model(model := read_model(start), run.model)
    state = SimpleNamespace(
        progress=SimpleNamespace(history=model.history, base=None), spec=model.spec, config={"seed": 0}
    )
    assert starting_model(str(source), "chatml", run, state) == starting_model(str(source), None, run, state) == start
    with pytest.raises(UserError, match="began with another chat template"):
        starting_model(str(source), "plain", run, state)

    later = RunFolder(tmp_path / "later")
    assert starting_model(str(run.model), "chatml", later, None) == run.model
    with pytest.raises(UserError, match=r"keeps its chat template.*export --format hf"):
        starting_model(str(run.model), "plain", later, None)


def test_a_groups_export_of_release_232cdf5_is_imported_with_its_speaker(source, tmp_path):
    opening = '{%- set bot = speaker | default("Ann \\"李\\"", true) %}\n'
    turns = (
        "{% for m in messages %}<|im_start|>{{ m.name or (bot if m.role == 'assistant' else m.role) }}\n"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ bot + '\n' }}{% endif %}"
    )
    (source / "chat_template.jinja").write_text(opening + turns)
    model, messages = open_hugging_face(str(source)), [{"role": "user", "name": "Bo", "content": "Hi"}]
    assert (model.spec.sample_layout.labels, model.spec.sample_layout.speaker) == ("names", 'Ann "李"')
    assert [our_prompt(model, messages)] == their_prompts(source, [messages])
    export_model(model, tmp_path / "hf", "hf", None, "Cy")
    assert "Ann" not in (tmp_path / "hf/chat_template.jinja").read_text()
    assert [our_prompt(model, messages, "Cy")] == their_prompts(tmp_path / "hf", [messages])


def test_an_export_that_reasons_is_imported_as_one(chat_model, tmp_path):
    model = with_layout(read_model(chat_model("qwen3")[1]), reasoning=True)
    export_model(model, tmp_path, "hf", None, None)
    assert open_hugging_face(str(tmp_path)).spec == model.spec
    assert [our_prompt(model, MESSAGES, thinks=True)] == their_prompts(tmp_path, [MESSAGES])


@pytest.mark.parametrize(
    ("family", "template", "styles", "complaint"),
    [
        ("qwen2", "chatlm", [], "chatlm cannot be read: No such file.*chatml or plain"),
        ("gpt2", "chatml", [], "its vocabulary lacks"),
        ("gpt2", "plain", ["plato2"], "--style thread"),
    ],
)
def test_a_template_that_cannot_be_given_is_refused(chat_model, family, template, styles, complaint):
    with pytest.raises(UserError, match=complaint):
        open_hugging_face(str(chat_model(family)[0]), styles=styles, template=template)
