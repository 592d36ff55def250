"""What a release offered must stay, unless an upgrade step in the changelog says otherwise.

Each JSON file here describes a release; never edit or regenerate one. The first pins fewer kinds of things.
"""

import json
import shutil
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
from surface import (
    STORED,
    arguments_of,
    command_named,
    defaults_of,
    keys_in,
    keys_of_first_record,
    metrics_of,
    options_of,
    parameters_of,
)
from upgrade_steps import UpgradeSteps

from fixtures import ROOT
from megaplato.inference.options import DecodingOptions
from megaplato.inference.responder import Candidate

CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
COMMITS = {"0.1.0": "b8d82fb", "0.2.0": "232cdf5"}
RELEASES = {
    version: json.loads(Path(__file__).with_name(f"{name}.json").read_text()) for version, name in COMMITS.items()
}
STEPS = {version: UpgradeSteps(CHANGELOG, version) for version in RELEASES}


def each_release(section):
    """Runs a test for each entry of this section, with its `name`, what it `was`, and the `steps` since."""
    cases = [
        pytest.param(name, pinned[name] if isinstance(pinned, dict) else None, STEPS[version], id=f"{version} {name}")
        for version, release in RELEASES.items()
        for pinned in [release.get(section, [])]
        for name in pinned
    ]
    return pytest.mark.parametrize(("name", "was", "steps"), cases)


def pinned_names(section):
    """For a section that only lists what must still be accepted."""
    return sorted({name for release in RELEASES.values() for name in release.get(section, [])})


@each_release("commands")
def test_every_command_keeps_its_arguments_and_options(name, was, steps):
    command = command_named(name)
    assert arguments_of(command) == was["arguments"]
    options = options_of(command)
    for spelling, usage in was["options"].items():
        if spelling not in options:
            assert steps.excuse_removal(spelling), spelling
            continue
        now = {key: options[spelling][key] for key in usage}
        assert now in (usage, usage | {"required": False}) or steps.excuse_change(spelling), spelling
    assert not [spelling for spelling in options.keys() - was["options"].keys() if options[spelling]["required"]]


@pytest.mark.parametrize("choice", pinned_names("configs"))
def test_every_key_experiment_and_size_keeps_its_values(choice, command, monkeypatch):
    monkeypatch.chdir(STORED)
    code, output, errors = command("train", *choice.split(), "--help")
    assert code == 0, errors
    keys = keys_in(output)
    for version, release in RELEASES.items():
        steps = STEPS[version]
        was = release["defaults"] | release["configs"][choice] if choice in release["configs"] else {}
        assert [key for key in was if key not in keys and not steps.excuse_removal(key)] == []
        changed = {key: old for key, old in was.items() if keys.get(key, old) != old}
        assert {key: old for key, old in changed.items() if not steps.excuse_default(key, old, choice)} == {}


@pytest.mark.parametrize("override", pinned_names("overrides"))
def test_every_choice_of_a_key_is_still_taken(override, command):
    code, _, errors = command("train", *override.split(), "--help")
    assert code == 0 or STEPS["0.2.0"].excuse_removal(override.partition("=")[0]), errors


@each_release("deepspeed")
def test_every_setting_for_deepspeed_is_still_taken(name, was, steps, command):
    code, _, errors = command("plan", "--gpus", "1", "model=tiny", f"parallel.deepspeed.{name}=1")
    assert code == 0 or steps.excuse_removal(name), errors


@pytest.mark.parametrize("options", pinned_names("reading"))
def test_every_format_and_column_is_still_known(options, command, tmp_path):
    """The options are checked before the file is opened."""
    assert "No such file" in command("convert", tmp_path / "absent", *options.split())[2]


@each_release("metrics")
def test_every_objective_keeps_its_metrics(name, was, steps):
    assert [metric for metric in was if metric not in metrics_of(name) and not steps.excuse_removal(metric)] == []


@each_release("outputs")
def test_every_printed_record_keeps_its_keys(name, was, steps, command, monkeypatch):
    monkeypatch.chdir(STORED)
    code, output, errors = command(*name.split())
    assert code == 0, errors
    assert [key for key in was if key not in keys_of_first_record(output) and not steps.excuse_removal(key)] == []


def test_a_run_keeps_its_logged_metrics_and_compare_its_keys(command, tmp_path):
    shutil.copytree(STORED / "corpus", tmp_path / "corpus")
    settings = "model=tiny train.steps=2 log.every=1 train.batch_tokens=512 train.precision=fp32"
    code, _, errors = command("train", *settings.split(), f"data.path={tmp_path}/corpus", f"run.dir={tmp_path}/run")
    assert code == 0, errors
    logged = {key for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines() for key in json.loads(line)}
    assert set(pinned_names("logged")) - logged == set()
    output = command("compare", tmp_path / "run", "--json", "--out", tmp_path / "compare.png")[1]
    assert set(pinned_names("compare")) - set(keys_of_first_record(output)) == set()


@each_release("Chatbot")
def test_chatbot_keeps_its_arguments(name, was, steps):
    now = parameters_of(name)
    positional = [each for each in was if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert (now[: len(positional)] == positional and all(each in now for each in was)) or steps.excuse_change(name)


@each_release("decoding_defaults")
def test_chatbot_keeps_its_decoding_defaults(name, was, steps):
    assert defaults_of(DecodingOptions).get(name) == was or steps.excuse_change(name)


def test_chatbot_keeps_its_decoding_options_and_its_candidates_their_attributes():
    assert {each.name for each in fields(DecodingOptions)} >= set(pinned_names("decoding"))
    assert {each.name for each in fields(Candidate)} >= set(pinned_names("Candidate"))


def test_only_a_later_steps_headline_excuses_a_change():
    steps = UpgradeSteps(
        "## 3\n### Upgrading\n- **`--a` is gone.** Give `--b`.\n- **`k` in `+experiment=x` is now 2.** Give\n  `k=1`.\n"
        "### Fixed\n- **`--c` is gone.** Yes.\n## 2\n### Upgrading\n- **`--d` is gone.** Yes.\n",
        since="2",
    )
    assert [name for name in ("--a", "--b", "--c", "--d", "k") if steps.excuse_removal(name)] == ["--a"]
    assert steps.excuse_default("k", 1, "+experiment=x")
    assert not steps.excuse_default("k", 1, "+experiment=y") and not steps.excuse_default("k", 0, "+experiment=x")


def test_the_version_is_the_changelogs_newest(command):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version")[:2] == (0, f"megaplato {version}\n")
    assert CHANGELOG.split("\n## ")[1].split()[0] == version
